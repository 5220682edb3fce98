//! The settings of backups, and checking one with no cluster.

use std::process::Command;

use crate::support::{Sandbox, assert_flags, assert_has};

const RECIPIENT: &str = "age1nxapxkx054cjjdfr9teyks6zuhxcrrgrme4pcxad4886sp0y74cqykv274";
const CREDENTIALS: &str = "AWS_ACCESS_KEY_ID=ada\nAWS_REGION=far\nAWS_SECRET_ACCESS_KEY=hunter2\n";
pub const BACKUP: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1/backup.tar.gz");

pub fn to_bucket() -> String {
    format!("--backup-to s3://b/c --backup-recipient {RECIPIENT} --backup-credentials-path s3.env")
}

#[test]
fn a_new_cluster_keeps_five_backups_of_every_twelve_hours_and_a_month_of_its_audit_log() {
    let sandbox = Sandbox::rendered("");
    let schedule = &sandbox.documents("assets/files/bootkube-backups.yaml")[0];
    assert_eq!((&schedule["every"], &schedule["keep"]), (&"12h".into(), &5.into()));
    let flags = ["--audit-log-maxage=30", "--audit-log-maxbackup=10", "--audit-log-maxsize=100"];
    assert_flags(&sandbox.command_line("assets/manifests/kube-apiserver.yaml"), &flags);
}

#[test]
fn settings_that_would_lose_or_expose_backups_are_refused_and_no_secret_is_quoted() {
    let sandbox = Sandbox::new();
    sandbox.write("s3.env", CREDENTIALS);
    sandbox.write("half.env", "AWS_SECRET_ACCESS_KEY=hunter2\n");
    sandbox.write("nowhere.env", CREDENTIALS.replace("AWS_REGION=far\n", ""));
    sandbox.write("bare.env", "hunter2\n");
    for (flags, words) in [
        ("--backup-every 1s", "too short"),
        ("--backup-keep 0", "would delete each"),
        ("--backup-to backups", "relative path"),
        ("--backup-to https://ada:hunter2@b", "s3://BUCKET/FOLDER"),
        ("--backup-recipient AGE-SECRET-KEY-1hunter2", "not a public key"),
        ("--backup-credentials-path s3.env", "is for a bucket"),
        ("--backup-to s3://b --backup-credentials-path s3.env", "unencrypted"),
        (&format!("--backup-to s3://b --backup-recipient {RECIPIENT}"), "needs credentials"),
        (&to_bucket().replace("s3.env", "half.env"), "AWS_ACCESS_KEY_ID is missing"),
        (&to_bucket().replace("s3.env", "nowhere.env"), "AWS_REGION is missing"),
        (&to_bucket().replace("s3.env", "bare.env"), "bare.env"),
        (&to_bucket().replace("s3.env", "absent.env"), "absent.env"),
    ] {
        let run = sandbox.run(&format!("render {flags}")).fails_with(&[words]);
        assert!(!run.stderr.contains("hunter2"), "{}", run.stderr);
        assert!(!sandbox.path("assets").exists());
    }
}

#[test]
fn credentials_reach_one_file_however_they_were_saved() {
    let utf_16 = "\u{feff}".encode_utf16().chain(CREDENTIALS.encode_utf16());
    for saved in [
        CREDENTIALS.into(),
        format!("\u{feff}{}", CREDENTIALS.replace('\n', "\r\n")).into_bytes(),
        utf_16.flat_map(u16::to_le_bytes).collect(),
        b"# s3\nexport AWS_DEFAULT_REGION=far\nexport AWS_ACCESS_KEY_ID='ada'\nexport AWS_SECRET_ACCESS_KEY=\"hunter2\"".into(),
        b"[default]\nregion = far\naws_access_key_id = ada\naws_secret_access_key = hunter2 \n".into(),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("s3.env", saved);
        sandbox.run(&format!("render {}", to_bucket())).ok();
        let mut files = sandbox.files("assets");
        files.retain(|_, text| text.contains("hunter2"));
        assert_eq!(
            files,
            [("files/bootkube-backup-credentials".into(), CREDENTIALS.into())].into()
        );
    }
}

#[test]
fn a_backup_is_verified_anywhere_also_after_the_age_tool_has_encrypted_it() {
    let sandbox = Sandbox::new();
    let script = format!(
        "age-keygen -o key; age-keygen -o other; age -e -i key -o sealed '{BACKUP}'
        head -c -1 sealed >cut; sed 's/$/\\r/' key >key.txt"
    );
    let made = Command::new("sh").args(["-ec", &script]).current_dir(sandbox.path("")).output();
    assert!(made.unwrap().status.success(), "this test needs Debian's package `age`");
    for call in [BACKUP, "sealed --identity key", "sealed --identity key.txt"] {
        assert_has(
            &sandbox.run(&format!("backup --verify {call}")).ok().stdout,
            &["is whole", "v1.34.3"],
        );
    }
    for (call, words) in [
        ("sealed", "is encrypted"),
        ("sealed --identity other", "to another key"),
        ("sealed --identity cut", "not a secret key"),
        ("cut --identity key", "is damaged"),
        ("key", "is not a backup"),
        ("absent", "cannot read absent"),
        (".", "holds no scheduled backup"),
    ] {
        let run = sandbox.run(&format!("backup --verify {call}")).fails_with(&[words]);
        assert!(!run.stderr.contains("AGE-SECRET"));
    }
}
