//! Turns a transcript file into steps.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};

pub struct Transcript {
    pub name: String,
    pub flags: String,
    pub cases: Vec<Case>,
}

pub struct Case {
    pub name: String,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub number: usize,
    pub source: String,
    pub step: Step,
}

pub enum Step {
    Send(Message),
    Expect(Message),
    /// `NAME` or `NAME=VALUE`, for each stat that must be there.
    ExpectStats(Vec<String>),
    ExpectClose,
    Switch(String),
    Sleep(Duration),
    HangUp,
}

#[derive(Default)]
pub struct Message {
    pub is_binary: bool,
    /// No two literals are adjacent, and none is empty.
    pub parts: Vec<Part>,
}

pub enum Part {
    Literal(Vec<u8>),
    Placeholder(String),
}

impl Transcript {
    pub fn load(path: &Path) -> Self {
        let name = path.file_name().unwrap().to_string_lossy().into_owned();
        let mut transcript = Self { name, flags: String::new(), cases: Vec::new() };
        for (number, source) in (1..).zip(fs::read_to_string(path).unwrap().lines()) {
            if let Err(error) = transcript.add(number, source) {
                panic!("{}:{number}: {error:#}", path.display());
            }
        }
        assert!(!transcript.cases.is_empty(), "{} has no case", path.display());
        transcript
    }

    pub fn time_asleep(&self) -> Duration {
        let lines = self.cases.iter().flat_map(|case| &case.lines);
        lines.map(|line| if let Step::Sleep(time) = line.step { time } else { Duration::ZERO }).sum()
    }

    fn add(&mut self, number: usize, source: &str) -> Result<()> {
        if source.is_empty() || source.starts_with('#') {
            return Ok(());
        }
        let (verb, text) = source.split_once(' ').unwrap_or((source, ""));
        match (verb, self.cases.last_mut()) {
            ("flags", None) => self.flags = format!("{} {text}", self.flags),
            ("case", _) => self.cases.push(Case { name: text.into(), lines: Vec::new() }),
            (_, Some(case)) => {
                case.lines.push(Line { number, source: source.into(), step: step(verb, text)? })
            }
            (_, None) => bail!("{verb:?} comes before the first case"),
        }
        Ok(())
    }
}

fn step(verb: &str, text: &str) -> Result<Step> {
    Ok(match verb {
        ">" => Step::Send(Message::text(text, b"\r\n")?),
        ">-" => Step::Send(Message::text(text, b"")?),
        ">x" => Step::Send(Message::binary(text)?),
        "<" => Step::Expect(Message::text(text, b"\r\n")?),
        "<x" => Step::Expect(Message::binary(text)?),
        "<stats" => Step::ExpectStats(text.split_whitespace().map(String::from).collect()),
        "closed" => Step::ExpectClose,
        "conn" => Step::Switch(text.into()),
        "sleep" => Step::Sleep(Duration::from_secs_f64(text.parse()?)),
        "hangup" => Step::HangUp,
        _ => bail!("unknown verb {verb:?}"),
    })
}

impl Message {
    fn text(text: &str, ending: &[u8]) -> Result<Self> {
        let mut message = Self::default();
        message.push_text(text)?;
        message.push_bytes(ending);
        Ok(message)
    }

    fn binary(words: &str) -> Result<Self> {
        let mut message = Self { is_binary: true, parts: Vec::new() };
        for (index, piece) in words.split('"').enumerate() {
            let is_quoted = index % 2 == 1;
            if is_quoted {
                message.push_text(piece)?;
                continue;
            }
            for word in piece.split_whitespace() {
                if word.starts_with('$') {
                    message.push_text(word)?;
                } else {
                    message.push_bytes(&word.as_bytes().chunks(2).map(hex_byte).collect::<Result<Vec<_>>>()?);
                }
            }
        }
        Ok(message)
    }

    fn push_text(&mut self, mut text: &str) -> Result<()> {
        while let Some((before, rest)) = text.split_once("${") {
            let (inside, after) = rest.split_once('}').context("a placeholder has no end")?;
            self.push_bytes(&unescape(before)?);
            match inside.split_once('*').filter(|(count, _)| !count.is_empty()) {
                Some((count, unit)) => self.push_bytes(&unescape(unit)?.repeat(count.parse()?)),
                None => self.parts.push(Part::Placeholder(inside.into())),
            }
            text = after;
        }
        self.push_bytes(&unescape(text)?);
        Ok(())
    }

    fn push_bytes(&mut self, bytes: &[u8]) {
        match self.parts.last_mut() {
            Some(Part::Literal(last)) => last.extend_from_slice(bytes),
            _ if bytes.is_empty() => {}
            _ => self.parts.push(Part::Literal(bytes.into())),
        }
    }
}

fn unescape(text: &str) -> Result<Vec<u8>> {
    let mut rest = text.as_bytes();
    let mut bytes = Vec::new();
    loop {
        let (byte, length) = match rest {
            [] => return Ok(bytes),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', b's', ..] => (b' ', 2),
            [b'\\', b'\\', ..] => (b'\\', 2),
            [b'\\', b'x', high, low, ..] => (hex_byte(&[*high, *low])?, 4),
            [b'\\', ..] => bail!("unknown escape in {text:?}"),
            [byte, ..] => (*byte, 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
}

fn hex_byte(digits: &[u8]) -> Result<u8> {
    Ok(u8::from_str_radix(str::from_utf8(digits)?, 16)?)
}
