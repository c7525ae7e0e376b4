//! A whole file as records by id, or the line of its first fault. No message quotes a value.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cloister_identity::Blob;
use cloister_protocol::json::Json;
use cloister_protocol::vault::{Collection, MAX_RECORD};
use indicatif::{ProgressBar, ProgressFinish};
use serde_json::value::RawValue;

use super::table;

/// All of a file is held in memory until it has been checked.
const MAX_RECORDS: usize = 1_000_000;

pub fn read(text: &str, id: &str, tagging: &Collection) -> Result<Vec<(String, Blob)>> {
    let start = text.trim_start();
    ensure!(
        !["```", "//", "/*"].iter().any(|mark| start.starts_with(mark)),
        "it starts with a comment or a code fence; keep only the data"
    );
    let objects: Box<dyn Iterator<Item = Result<(usize, String)>>> = if start.starts_with(['[', '{']) {
        Box::new(json_objects(text, id)?.map(Ok))
    } else {
        Box::new(table::objects(text, id)?)
    };
    let progress = ProgressBar::new(text.lines().count() as u64).with_finish(ProgressFinish::AndClear);
    let (mut records, mut lines, mut unmet) = (Vec::new(), HashMap::new(), BTreeSet::from_iter(tagging.sealed.keys()));
    for object in objects {
        let (line, object) = object?;
        let (id, mut json) = checked(&object, id, tagging).with_context(|| format!("line {line}"))?;
        if let Some(first) = lines.insert(id.clone(), line) {
            bail!("line {line}: this id is on line {first} too; keep one, or name another field with --id");
        }
        ensure!(records.len() < MAX_RECORDS, "it has over {MAX_RECORDS} records; import it in parts");
        unmet.retain(|path| json.at(path).is_ok_and(|found| found.is_empty()));
        records.push((id, Blob(json.to_string().into())));
        progress.set_position(line as u64);
    }
    ensure!(!records.is_empty(), "it holds no records");
    // A misspelt name would leave the real field in the open.
    if let Some(path) = unmet.first() {
        bail!("no record has the field {path:?}, which is to be sealed; spell it as the file does");
    }
    Ok(records)
}

fn checked<'a>(object: &'a str, id: &str, tagging: &Collection) -> Result<(String, Json<'a>)> {
    ensure!(object.len() <= MAX_RECORD, "the record is over the limit of {} MiB", MAX_RECORD >> 20);
    let Some(Json::Object(fields)) = Json::parse(object.as_bytes()) else {
        bail!("a record must be a JSON object with no key twice, and at most 48 deep");
    };
    let alike = fields.iter().filter(|(key, _)| key.eq_ignore_ascii_case(id));
    let value = alike
        .max_by_key(|(key, _)| key == id)
        .map(|(_, value)| value)
        .with_context(|| format!("the record has no {id:?}; name the ids' field with --id"))?;
    let whole_number = || Some(value.to_string()).filter(|text| text.bytes().all(|byte| byte.is_ascii_digit()));
    let own = value.as_string().or_else(whole_number).context("an id must be text or a whole number")?;
    let own = own.trim();
    ensure!(!own.is_empty(), "the id is empty; fill it in, or take the record out");
    let is_rounded = own.split_once("E+").is_some() && own.parse::<f64>().is_ok();
    ensure!(!is_rounded, "a spreadsheet has rounded this id; format its column as text, and export it again");
    tagging.check_record(own, object.as_bytes()).map_err(|fault| anyhow!(fault))?;
    Ok((own.to_owned(), Json::Object(fields)))
}

/// Of a list, of objects one after another, or of an object that holds only a list.
fn json_objects(text: &str, id: &str) -> Result<impl Iterator<Item = (usize, String)>> {
    let values: Result<Vec<&RawValue>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    let mut values = values.map_err(|error| anyhow!("line {}: this is not valid JSON: {error}", error.line()))?;
    if let [only] = values[..] {
        let wrapper = serde_json::from_str::<BTreeMap<String, &RawValue>>(only.get()).ok();
        let wrapped = wrapper.filter(|keys| keys.len() == 1 && !keys.contains_key(id));
        let list = wrapped.and_then(|keys| keys.into_values().next()).unwrap_or(only);
        values = serde_json::from_str(list.get()).unwrap_or(values);
    }
    let (mut line, mut counted) = (1, 0);
    Ok(values.into_iter().map(move |value| {
        let offset = value.get().as_ptr().addr() - text.as_ptr().addr();
        line += text[counted..offset].matches('\n').count();
        counted = offset;
        (line, value.get().to_owned())
    }))
}
