//! Stands before a source, so that a test can hold a fill up, or make the source one that cannot be followed.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use socket2::SockRef;

pub const AS_MEMCACHED: &str = "unknown\r\n";
pub const AS_VERSION_1: &str = "replicate start 1\r\n";

#[derive(Clone)]
pub struct Proxy {
    pub address: SocketAddr,
    is_holding: Arc<(Mutex<bool>, Condvar)>,
    followers: Arc<Mutex<Vec<TcpStream>>>,
    listener: Arc<TcpListener>,
}

impl Proxy {
    /// It starts out holding. Without `can_follow` it answers `replicate` as memcached does.
    pub fn start(source: SocketAddr, can_follow: bool) -> Self {
        Self::start_at(([127, 0, 0, 1], 0).into(), source, (!can_follow).then_some(AS_MEMCACHED))
    }

    /// The source gets `greeting` in place of `replicate start`.
    pub fn start_at(address: SocketAddr, source: SocketAddr, greeting: Option<&'static str>) -> Self {
        let listener = Arc::new(TcpListener::bind(address).unwrap());
        let proxy = Self {
            address: listener.local_addr().unwrap(),
            is_holding: Arc::new((Mutex::new(true), Condvar::new())),
            followers: Arc::default(),
            listener,
        };
        let own = proxy.clone();
        thread::spawn(move || {
            for follower in own.listener.incoming().map_while(Result::ok) {
                let own = own.clone();
                own.followers.lock().unwrap().push(follower.try_clone().unwrap());
                thread::spawn(move || own.forward(&follower, &TcpStream::connect(source)?, greeting));
            }
        });
        proxy
    }

    pub fn hold(&self, holds: bool) {
        *self.is_holding.0.lock().unwrap() = holds;
        self.is_holding.1.notify_all();
    }

    /// Breaks the connections, whatever is on its way.
    pub fn cut(&self) {
        self.followers.lock().unwrap().drain(..).for_each(|follower| _ = follower.shutdown(Shutdown::Both));
    }

    pub fn stop_listening(&self) {
        SockRef::from(&*self.listener).shutdown(Shutdown::Both).unwrap();
    }

    fn forward(
        &self,
        follower: &TcpStream,
        mut source: &TcpStream,
        greeting: Option<&str>,
    ) -> io::Result<()> {
        follower.set_nodelay(true).and(source.set_nodelay(true))?;
        let (mut from, mut to) = (source.try_clone()?, follower.try_clone()?);
        thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Both)));
        let mut requests = BufReader::new(follower);
        while let bytes @ [_, ..] = requests.fill_buf()? {
            drop(self.is_holding.1.wait_while(self.is_holding.0.lock().unwrap(), |holds| *holds));
            source.write_all(
                greeting.filter(|_| bytes.starts_with(b"replicate start")).map_or(bytes, str::as_bytes),
            )?;
            let len = bytes.len();
            requests.consume(len);
        }
        source.shutdown(Shutdown::Both)
    }
}
