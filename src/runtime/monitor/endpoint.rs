//! A thread that asks the shards how they are, and tells monitors over HTTP.
//!
//! A shard's part is to copy its counters into a channel. It never sees a monitor's socket.

use std::net::{Shutdown, TcpListener};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use socket2::SockRef;

use super::http::{self, Response};
use crate::base::tenant::Tenant;
use crate::config::Failure;
use crate::host::clock::Clock;
use crate::net::{Phase, WorkerGroup};
use crate::observe::metrics;
use crate::observe::peer::Viewer;
use crate::observe::report::Report;
use crate::protocol::Group;
use crate::shard::{Message, Requester, Task, TaskResult};

/// How long a request waits for the shards before it gets a 503.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Ports(Arc<[TcpListener]>);

impl Ports {
    /// Stops listening, so that a successor can bind while this server is still saving its cache.
    pub fn release(self) {
        self.0.iter().for_each(|listener| _ = SockRef::from(listener).shutdown(Shutdown::Both));
    }
}

pub fn start(
    listeners: Vec<TcpListener>,
    context: &Arc<WorkerGroup>,
    clock: Clock,
) -> Result<Ports, Failure> {
    let listeners = Arc::<[_]>::from(listeners);
    let ports = Ports(Arc::clone(&listeners));
    if listeners.is_empty() {
        return Ok(ports);
    }
    let (answers, results) = mpsc::channel();
    let mut endpoint = Monitor { context: Arc::clone(context), clock, answers, results, awaited: 0 };
    let context = Arc::clone(context);
    let is_open = move || context.phase() != Phase::Freezing;
    let serve = move || {
        http::serve(&listeners, is_open, |path, arrived| endpoint.respond(path, arrived + ANSWER_TIMEOUT))
    };
    let thread = thread::Builder::new().name("metrics".into()).spawn(serve);
    thread
        .map(|_| ports)
        .map_err(|error| Failure::system(format!("cannot start the metrics thread: {error}")))
}

struct Monitor {
    context: Arc<WorkerGroup>,
    clock: Clock,
    answers: mpsc::Sender<TaskResult>,
    results: mpsc::Receiver<TaskResult>,
    /// Shards that have yet to answer the last question.
    awaited: usize,
}

impl Monitor {
    fn respond(&mut self, path: &str, deadline: Instant) -> Response {
        let response = match path {
            "/readyz"
                if let Some(cause) = self.context.shared().warming.unreadiness(self.clock.now().micros) =>
            {
                Err(cause.into())
            }
            "/healthz" | "/readyz" => self.ask(Task::Ping, deadline).map(|_| Response::text("200 OK", "ok")),
            "/metrics" => {
                self.ask(Task::Report(Group::Tenants, Viewer::OPERATOR), deadline).map(|report| Response {
                    status: "200 OK",
                    content_type: metrics::CONTENT_TYPE,
                    body: metrics::render(
                        &report,
                        &self.context.shared().describe(Tenant::DEFAULT, self.clock.now()),
                    ),
                })
            }
            _ => Ok(Response::text("404 Not Found", "there are /metrics, /healthz and /readyz")),
        };
        response.unwrap_or_else(|cause| Response::text("503 Service Unavailable", &cause))
    }

    fn ask(&mut self, task: Task, deadline: Instant) -> Result<Report, String> {
        if self.context.is_stopping() {
            return Err("the server is stopping".into());
        }
        // Late answers first: a shard that is stuck then never has more than one question waiting.
        self.gather(deadline)?;
        for shard in 0..self.context.wakers().len() {
            let question = Message::Task(Requester::Outside(self.answers.clone()), task.clone());
            self.context.post(shard, question);
        }
        self.awaited = self.context.wakers().len();
        self.gather(deadline)
    }

    fn gather(&mut self, deadline: Instant) -> Result<Report, String> {
        let mut sum = Report::default();
        while self.awaited > 0 {
            match self.results.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(TaskResult::Report(report)) => sum.merge(report.since_start()),
                Ok(_) => {}
                Err(_) => {
                    return Err(format!(
                        "{} of {} shards do not answer",
                        self.awaited,
                        self.context.wakers().len()
                    ));
                }
            }
            self.awaited -= 1;
        }
        Ok(sum)
    }
}
