//! The baseline: one nginx process that ends TLS, fills in the key, and passes bodies on unbuffered over kept TLS.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::party::KEY;

pub struct Nginx {
    pub port: u16,
    process: Child,
}

impl Nginx {
    /// `folder` holds the party's certificates.
    pub fn start(folder: &Path, party: u16) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        fs::write(folder.join("nginx.conf"), configuration(port, party))?;
        // Debian keeps it off an ordinary user's path.
        let spawn =
            |program| Command::new(program).args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder).spawn();
        let process = spawn("nginx").or_else(|_| spawn("/usr/sbin/nginx"));
        let mut nginx = Self { port, process: process.context("cannot start nginx; install nginx-light")? };
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            ensure!(nginx.process.try_wait()?.is_none(), "nginx ended before it listened");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(nginx)
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn configuration(port: u16, party: u16) -> String {
    format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
        http {{
            access_log off;
            client_body_temp_path temp; proxy_temp_path temp;
            fastcgi_temp_path temp; scgi_temp_path temp; uwsgi_temp_path temp;
            upstream party {{ server 127.0.0.1:{party}; keepalive 4; keepalive_requests 1000000; }}
            server {{
                listen 127.0.0.1:{port} ssl;
                ssl_protocols TLSv1.3; ssl_certificate localhost.pem; ssl_certificate_key localhost.pem;
                keepalive_requests 1000000; client_max_body_size 0; client_body_buffer_size 128k;
                location / {{
                    proxy_pass https://party;
                    proxy_http_version 1.1; proxy_request_buffering off;
                    proxy_set_header Connection ''; proxy_set_header Authorization {KEY};
                    proxy_ssl_protocols TLSv1.3; proxy_ssl_name localhost;
                    proxy_ssl_verify on; proxy_ssl_trusted_certificate ca.pem;
                }}
            }}
        }}"
    )
}
