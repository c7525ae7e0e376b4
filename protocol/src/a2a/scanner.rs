//! Finds the ids in one JSON reply as it goes by, keeping nothing else of it.
//!
//! It does not check the JSON. A server that writes nonsense can only misname its own tasks, as it could anyway.

use super::{Id, MAX_ID};

/// An id at its longest, with each byte as a `\u` escape, and in quotes.
const MAX_LITERAL: usize = 6 * MAX_ID + 2;
/// As deep as ids lie: the reply, its result, a list of tasks, and a task.
const MAX_OPEN: usize = 4;

#[derive(Default)]
pub struct Scanner {
    /// The objects and lists around this point that may hold ids.
    open: Vec<Level>,
    /// How many more are around it, inside those.
    skipped: u64,
    string: Option<Quoted>,
    /// The string so far, if it matters.
    literal: Vec<u8>,
}

struct Quoted {
    kept: bool,
    escaped: bool,
}

#[derive(Default)]
struct Level {
    /// The field whose value comes next, or `None` before a key.
    field: Option<Field>,
    is_list: bool,
    /// Push configurations and JSON-RPC replies have an `id` too. Only a task also has a `status`.
    is_task: bool,
    id: Option<String>,
    task: Option<String>,
    context: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Id,
    TaskId,
    ContextId,
    Status,
    Task,
    Tasks,
    /// A result, message or update.
    Wrapper,
    Other,
}

impl Scanner {
    pub fn push(&mut self, mut bytes: &[u8], found: &mut Vec<Id>) {
        while let Some((&byte, rest)) = bytes.split_first() {
            if self.string.is_some() {
                bytes = self.continue_string(bytes);
                continue;
            }
            bytes = rest;
            match byte {
                b'"' => self.begin_string(),
                b'{' | b'[' => self.enter(byte == b'['),
                b'}' | b']' if self.skipped > 0 => self.skipped -= 1,
                b'}' | b']' => found.extend(self.open.pop().into_iter().flat_map(Level::ids)),
                b',' if self.skipped == 0 => {
                    if let Some(level) = self.open.last_mut().filter(|level| !level.is_list) {
                        level.field = None;
                    }
                }
                _ => {}
            }
        }
    }

    /// Reports what a reply that was cut short had named, and makes ready for another.
    pub fn end(&mut self, found: &mut Vec<Id>) {
        found.extend(self.open.drain(..).rev().flat_map(Level::ids));
        (self.skipped, self.string) = (0, None);
    }

    fn enter(&mut self, is_list: bool) {
        let field = self.open.last().map_or(Some(Field::Wrapper), |level| level.field);
        let level = match (field, is_list) {
            _ if self.skipped > 0 || self.open.len() == MAX_OPEN => None,
            (Some(Field::Tasks), true) => Some(Level { is_list, field: Some(Field::Task), ..Level::default() }),
            (Some(Field::Task), false) => Some(Level { is_task: true, ..Level::default() }),
            (Some(Field::Wrapper), false) => Some(Level::default()),
            _ => None,
        };
        match level {
            Some(level) => self.open.push(level),
            None => self.skipped += 1,
        }
    }

    fn begin_string(&mut self) {
        let matters = |level: &Level| matches!(level.field, None | Some(Field::Id | Field::TaskId | Field::ContextId));
        self.string = Some(Quoted { kept: self.skipped == 0 && self.open.last().is_some_and(matters), escaped: false });
        self.literal.clear();
        self.literal.push(b'"');
    }

    /// Reads to the next quote or backslash, and gives what is left.
    fn continue_string<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let Some(string) = &mut self.string else { return bytes };
        let escaped = std::mem::take(&mut string.escaped);
        let last = if escaped { 0 } else { memchr::memchr2(b'"', b'\\', bytes).unwrap_or(bytes.len() - 1) };
        let (read, rest) = bytes.split_at(last + 1);
        if string.kept {
            // A literal that is cut here lacks its closing quote, and so does not parse.
            self.literal.extend(read.iter().take(MAX_LITERAL - self.literal.len()));
        }
        match read[last] {
            b'\\' if !escaped => string.escaped = true,
            b'"' if !escaped => {
                if let (true, Some(level)) = (string.kept, self.open.last_mut()) {
                    level.take(&self.literal);
                }
                self.string = None;
            }
            _ => {}
        }
        rest
    }
}

impl Level {
    fn take(&mut self, literal: &[u8]) {
        let text = serde_json::from_slice::<String>(literal).ok().filter(|text| (1..=MAX_ID).contains(&text.len()));
        match self.field {
            Some(Field::Id) => self.id = text,
            Some(Field::TaskId) => self.task = text,
            Some(Field::ContextId) => self.context = text,
            Some(_) => {}
            None => {
                self.field = Some(text.map_or(Field::Other, |key| Field::named(&key)));
                self.is_task |= self.field == Some(Field::Status);
            }
        }
    }

    fn ids(self) -> impl Iterator<Item = Id> {
        let task = self.task.or(self.id.filter(|_| self.is_task));
        self.context.map(Id::Context).into_iter().chain(task.map(Id::Task))
    }
}

impl Field {
    fn named(key: &str) -> Self {
        match key {
            "id" => Self::Id,
            "taskId" | "task_id" => Self::TaskId,
            "contextId" | "context_id" => Self::ContextId,
            "status" => Self::Status,
            "task" => Self::Task,
            "tasks" => Self::Tasks,
            "result" | "message" | "msg" | "statusUpdate" | "status_update" | "artifactUpdate" | "artifact_update" => {
                Self::Wrapper
            }
            _ => Self::Other,
        }
    }
}
