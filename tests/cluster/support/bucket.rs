//! SeaweedFS on the hosts' network, as an S3 bucket.

use std::fs;

use serde_json::{Value, json};

use super::{Desk, Lab, Server, eventually, lab_dir};

const FILER: &str = "http://198.18.0.1:8888/buckets/backups";

pub struct Bucket<'a> {
    lab: &'a Lab,
    server: Option<Server>,
    data: tempfile::TempDir,
}

impl<'a> Bucket<'a> {
    pub const URL: &'static str = "s3://backups/lab";
    pub const SECRET: &'static str = "planted/bucket+secret";

    /// Leaves its credentials on the desk, as `bucket.env`.
    pub fn new(lab: &'a Lab, desk: &Desk) -> Self {
        let mut bucket = Self { lab, server: None, data: tempfile::tempdir().unwrap() };
        let credentials = [json!({"accessKey": "lab", "secretKey": Self::SECRET})];
        let user = json!({"name": "lab", "credentials": credentials, "actions": ["Read", "Write", "List"]});
        let users = json!({"identities": [user]});
        fs::write(bucket.data.path().join("s3.json"), users.to_string()).unwrap();
        let variables = format!(
            "AWS_ACCESS_KEY_ID=lab\nAWS_SECRET_ACCESS_KEY={}\nAWS_ENDPOINT_URL=http://198.18.0.1:8333\n",
            Self::SECRET
        );
        fs::write(desk.path("bucket.env"), variables).unwrap();
        bucket.start();
        bucket.curl(&format!("-X POST {FILER}/"));
        bucket
    }

    pub fn start(&mut self) {
        let cache = lab_dir() + "/cache";
        let data = self.data.path().display();
        let weed = format!(
            "outside {cache}/seaweedfs/bin/weed -logdir={data} server -dir={data} -ip=198.18.0.1 -s3 -s3.config={data}/s3.json \
            -master.telemetry=false -master.volumeSizeLimitMB=100 -volume.max=50"
        );
        self.server = Some(self.lab.serve(&weed.split_whitespace().collect::<Vec<_>>()));
        let call = "curl -s --noproxy '*' http://198.18.0.1:8333";
        eventually("the bucket answers", || self.lab.outside(call).succeeded());
    }

    pub fn stop(&mut self) {
        self.server = None;
    }

    /// In order.
    pub fn files(&self) -> Vec<String> {
        let listed = self.curl(&format!("-H 'Accept: application/json' {FILER}/lab/"));
        let listed: Value = serde_json::from_str(&listed).unwrap();
        let paths = listed["Entries"].as_array().into_iter().flatten();
        paths.filter_map(|it| Some(it["FullPath"].as_str()?.rsplit_once('/')?.1.into())).collect()
    }

    pub fn add(&self, file: &str) {
        self.curl(&format!("-X PUT -d theirs {FILER}/lab/{file}"));
    }

    /// A command that prints a file.
    pub fn cat(file: &str) -> String {
        format!("curl -fsS --noproxy '*' {FILER}/lab/{file}")
    }

    #[track_caller]
    fn curl(&self, arguments: &str) -> String {
        self.lab.outside(&format!("curl -fsS --noproxy '*' {arguments}")).ok()
    }
}
