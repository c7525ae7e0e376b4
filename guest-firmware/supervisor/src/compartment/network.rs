//! The supervisor's way in to a server that listens inside a compartment.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::net::{TcpSocket, TcpStream};

use crate::step::Step;

/// Above the time that a large Python server takes to start under emulation.
const START_PATIENCE: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(25);

/// A compartment's network namespace.
pub struct Network(File);

impl Network {
    pub fn of_this_thread() -> io::Result<Self> {
        File::open("/proc/thread-self/ns/net").map(Self)
    }

    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let (namespace, (made, making)) = (self.0.try_clone()?, tokio::sync::oneshot::channel());
        // A socket stays in the namespace in which it was made, so a thread is spent on entering that.
        std::thread::Builder::new().spawn(move || {
            let entered = move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network));
            drop(made.send(entered.map_err(io::Error::from).and_then(|()| TcpSocket::new_v4())));
        })?;
        let stream = making.await.step("enter the compartment")??.connect((Ipv4Addr::LOCALHOST, port).into()).await?;
        // With nobody listening, a socket can be given this very port and meet itself.
        if stream.local_addr()?.port() == port {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true).map(|()| stream)
    }

    pub async fn await_listener(&self, port: u16) -> io::Result<()> {
        let listening = async {
            while self.connect(port).await.is_err() {
                tokio::time::sleep(POLL).await;
            }
        };
        Ok(tokio::time::timeout(START_PATIENCE, listening).await?)
    }
}
