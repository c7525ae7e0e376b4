//! Reads an answer from a server that is not trusted to keep it short.

/// `None` as soon as it is over `limit`.
pub async fn read_at_most(mut response: reqwest::Response, limit: usize) -> reqwest::Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        if body.len() > limit {
            return Ok(None);
        }
    }
    Ok(Some(body))
}
