//! A client of the Files and Batch APIs.

use http::Method;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::{CHAT, Client, Reply, chat, eventually};

pub struct BatchClient(pub Client);

impl BatchClient {
    pub const KEY: &str = "sk-batch";

    /// The `custom_id` of each line of a submitted file, which is also the start of its prompt.
    pub fn names(lines: usize) -> Vec<String> {
        (0..lines).map(|index| format!("{index:05}")).collect()
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.0.request(method, path).bearer_auth(Self::KEY)
    }

    /// Uploads so many chats, each of `bytes` more than its name. Returns the call that makes their batch.
    pub async fn upload(&self, lines: usize, bytes: usize) -> RequestBuilder {
        let part = "--edge\r\ncontent-disposition: form-data; name=";
        let mut form =
            format!("{part}purpose\r\n\r\nbatch\r\n{part}file; filename=in.jsonl\r\n\r\n");
        for name in Self::names(lines) {
            let body = chat(&format!("{name}{}", " ".repeat(bytes)));
            form += &format!(
                "{}\n",
                json!({"custom_id": name, "method": "POST", "url": CHAT, "body": body})
            );
        }
        let upload = self
            .request(Method::POST, "/v1/files")
            .body(form + "\r\n--edge--\r\n");
        let file =
            Reply::to(upload.header("content-type", "multipart/form-data; boundary=edge")).await;
        assert_eq!(file.status, 200, "{file:?}");
        let body = json!({"input_file_id": file.json()["id"], "endpoint": CHAT, "completion_window": "24h"});
        self.request(Method::POST, "/v1/batches").json(&body)
    }

    /// The same, and makes the batch. Returns its path.
    pub async fn submit(&self, lines: usize, bytes: usize) -> String {
        let batch = Reply::to(self.upload(lines, bytes).await).await;
        assert_eq!(batch.status, 200, "{batch:?}");
        format!("/v1/batches/{}", batch.json()["id"].as_str().unwrap())
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::to(self.request(Method::GET, path)).await
    }

    /// Waits until the batch at `path` has completed, with exactly one success for each line.
    pub async fn completes(&self, path: &str, lines: usize) {
        eventually("the batch to complete", async || {
            self.get(path).await.json()["status"] == "completed"
        })
        .await;
        let batch = self.get(path).await.json();
        assert_eq!(
            batch["request_counts"],
            json!({"total": lines, "completed": lines, "failed": 0})
        );
        let file = batch["output_file_id"].as_str().unwrap();
        let output = self.get(&format!("/v1/files/{file}/content")).await.text();
        let name = |line| serde_json::from_str::<Value>(line).unwrap()["custom_id"].take();
        let mut names = Vec::from_iter(output.lines().map(name));
        names.sort_by_key(Value::to_string);
        assert_eq!(names, Self::names(lines));
    }
}
