//! Stands before a source, so that a test can hold a fill up, or make the source one that cannot be followed.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

#[derive(Clone)]
pub struct Proxy {
    pub address: SocketAddr,
    is_holding: Arc<(Mutex<bool>, Condvar)>,
    followers: Arc<Mutex<Vec<TcpStream>>>,
}

impl Proxy {
    /// It starts out holding. Without `can_follow` it answers `replicate` as memcached does.
    pub fn start(source: SocketAddr, can_follow: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap(),
            is_holding: Arc::new((Mutex::new(true), Condvar::new())),
            followers: Arc::default(),
        };
        let own = proxy.clone();
        thread::spawn(move || {
            for follower in listener.incoming() {
                let (own, follower) = (own.clone(), follower.unwrap());
                own.followers.lock().unwrap().push(follower.try_clone().unwrap());
                thread::spawn(move || own.forward(&follower, &TcpStream::connect(source)?, can_follow));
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

    fn forward(&self, follower: &TcpStream, mut source: &TcpStream, can_follow: bool) -> io::Result<()> {
        follower.set_nodelay(true).and(source.set_nodelay(true))?;
        let (mut from, mut to) = (source.try_clone()?, follower.try_clone()?);
        thread::spawn(move || io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Both)));
        let mut requests = BufReader::new(follower);
        while let bytes @ [_, ..] = requests.fill_buf()? {
            drop(self.is_holding.1.wait_while(self.is_holding.0.lock().unwrap(), |holds| *holds));
            source.write_all(if !can_follow && bytes.starts_with(b"replicate") {
                b"unknown\r\n"
            } else {
                bytes
            })?;
            let len = bytes.len();
            requests.consume(len);
        }
        source.shutdown(Shutdown::Both)
    }
}
