//! A registry with the lab's images, behind a password and a private CA.

use serde_json::json;

use super::{Desk, Lab, Project, Server, eventually, lab, run};

const NAME: &str = "198.18.0.1:5000";

/// Serves the images of these Kubernetes versions, and makes the config pull all images from there.
pub fn serve(in_lab: &Lab, project: &mut Project, versions: &[&str], password: &str) -> Server {
    for version in versions {
        run(lab(&["registry"]).env("LAB_KUBERNETES", version)).ok();
    }
    let desk = &project.desk;
    desk.sh("new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        $new -subj /CN=registry-ca -keyout registry-ca.key -out registry-ca.crt
        $new -subj /CN=registry -keyout registry.key -out registry.crt -CA registry-ca.crt -CAkey registry-ca.key \
            -addext subjectAltName=IP:198.18.0.1 -addext basicConstraints=CA:FALSE");
    accept(desk, password);
    log_in(desk, password);
    let server = in_lab.serve(&["registry", desk.path("").to_str().unwrap()]);
    eventually("the registry serves", || {
        in_lab.outside(&format!("curl -sk --noproxy '*' https://{NAME}")).succeeded()
    });
    let mirrored = json!({"mirrors": [format!("https://{NAME}")]});
    project.config["registries"] = json!({
        "registry.k8s.io": mirrored, "docker.io": mirrored,
        NAME: {"ca": "registry-ca.crt", "credentials": "docker.json"},
    });
    server
}

/// From now on the registry takes only this password.
pub fn accept(desk: &Desk, password: &str) {
    desk.sh(&format!(
        r#"perl -le 'print "ada:", crypt("{password}", q($2b$04$) . "." x 22)' >htpasswd"#
    ));
}

/// Writes the file as `docker login` would.
pub fn log_in(desk: &Desk, password: &str) {
    desk.sh(&format!(r#"echo '{{"auths": {{"{NAME}": {{"auth": "'$(printf ada:{password} | base64)'"}}}}}}' >docker.json"#));
}
