//! What has been written, and what a server may therefore answer.
//!
//! One client writes, a request at a time, and each value has a new number as its client flags.

pub const KEYS: usize = 300;
const GROUPS: usize = 10;

pub fn key(number: usize) -> String {
    format!("g{}:{number}", number % GROUPS)
}

#[derive(Clone, Copy)]
pub enum Write {
    Set { key: usize, len: usize },
    Touch(usize),
    Delete(usize),
    DeletePrefix(usize),
    Flush,
}

impl Write {
    pub fn draw(random: &mut fastrand::Rng) -> Self {
        let key = random.usize(..KEYS);
        match random.u32(..4000) {
            0 => Self::Flush,
            1..40 => Self::DeletePrefix(key % GROUPS),
            40..200 => Self::Touch(key),
            200..1000 => Self::Delete(key),
            1000..1060 => Self::Set { key, len: 20_000 },
            _ => Self::Set { key, len: random.usize(..300) },
        }
    }

    fn keys(self) -> Vec<usize> {
        match self {
            Self::Set { key, .. } | Self::Delete(key) => vec![key],
            Self::Touch(_) => Vec::new(),
            Self::DeletePrefix(group) => (group..KEYS).step_by(GROUPS).collect(),
            Self::Flush => (0..KEYS).collect(),
        }
    }
}

pub struct History {
    /// By the number of a value, when a later write of its key was answered.
    replaced_at: Vec<u64>,
    /// By key, the values that have not been replaced.
    current: Vec<Vec<u32>>,
    /// By key, the value that the server in use must have.
    pub certain: Vec<Option<u32>>,
}

impl History {
    pub fn new() -> Self {
        Self { replaced_at: Vec::new(), current: vec![Vec::new(); KEYS], certain: vec![None; KEYS] }
    }

    pub fn replaced_at(&self, value: u32) -> u64 {
        self.replaced_at[value as usize]
    }

    /// Returns the request, and its number.
    pub fn begin(&mut self, write: Write) -> (String, u32) {
        let number = self.replaced_at.len() as u32;
        self.replaced_at.push(u64::MAX);
        write.keys().into_iter().for_each(|key| self.certain[key] = None);
        let request = match write {
            Write::Set { key: at, len } => {
                self.current[at].push(number);
                format!("set {} {number} 0 {len}\r\n{}\r\n", key(at), "v".repeat(len))
            }
            Write::Touch(at) => format!("touch {} 0\r\n", key(at)),
            Write::Delete(at) => format!("delete {}\r\n", key(at)),
            Write::DeletePrefix(group) => format!("delete_prefix g{group}:\r\n"),
            Write::Flush => "flush_all\r\n".into(),
        };
        (request, number)
    }

    pub fn end(&mut self, write: Write, number: u32, now_micros: u64) {
        for key in write.keys() {
            for value in self.current[key].extract_if(.., |value| *value < number) {
                self.replaced_at[value as usize] = now_micros;
            }
            self.certain[key] = self.current[key].last().copied();
        }
    }
}
