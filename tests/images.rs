//! Images of the user's own: packages from a recipe, and an OCI archive as the root.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use cloister_image::{FileDigest, Image, Part, Store};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Finished, Scene, cache, cloister, finish, image, interpreter_image};

/// Another machine's cache. With the packages at hand, it downloads none.
struct Builder(TempDir);

impl Builder {
    fn new() -> Self {
        image();
        let folder = TempDir::with_prefix("another folder").unwrap();
        symlink(cache().join("packages"), folder.path().join("packages")).unwrap();
        Self(folder)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = cloister(&self.0.path().join("home"));
        command.env("CLOISTER_CACHE", self.0.path()).current_dir(&self.0).args(["image", "build"]).args(arguments);
        command
    }

    fn build(&self, arguments: &[&str]) -> Finished {
        finish(&mut self.command(arguments))
    }

    #[track_caller]
    fn refuses(&self, arguments: &[&str], cause: &str) {
        let built = self.build(arguments);
        assert!(built.status != 0 && built.stdout.is_empty() && built.stderr.contains(cause), "{cause}: {built:#?}");
        assert!(Store::open(self.0.path()).unwrap().list().unwrap().is_empty());
    }
}

fn examples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/images")
}

fn interpreter() -> Image {
    Store::open(cache()).unwrap().find(interpreter_image()).unwrap()
}

/// As the examples' README runs it.
fn example(scene: &Scene, words: &[&str]) -> String {
    let mut run = scene.cloister(&["run", "--simulate", "--backend=process", "--image", interpreter_image()]);
    run.current_dir(examples()).args(["--policy=policy.toml", "--input=claims.csv", "--output"]);
    finish(run.arg(scene.path("output")).args(words)).ok()
}

#[test]
fn the_pandas_example_sums_and_draws() {
    let scene = Scene::new();
    assert_eq!(example(&scene, &["pandas/report.py"]), "{\"north\":200,\"south\":340,\"west, coast\":910}\n");
    assert!(fs::read(scene.path("output/totals.png")).unwrap().starts_with(b"\x89PNG"));
}

#[test]
fn the_node_example_imports_a_package_from_the_image() {
    let printed = example(&Scene::new(), &["node", "--", "node", "largest.mjs"]);
    assert_eq!(printed, "{\"claim\":1004,\"region\":\"west, coast\",\"amount\":910}\n");
}

#[test]
fn the_webassembly_example_masks_digits() {
    let claims = fs::read_to_string(examples().join("claims.csv")).unwrap();
    assert_eq!(example(&Scene::new(), &["wasm", "--", "sh", "run.sh"]), claims.replace(char::is_numeric, "#"));
}

#[test]
fn added_packages_are_in_their_own_image_alone_and_are_measured() {
    let scene = Scene::new();
    scene.write("code/look.sh", "jq -n 6*7; numpy-config --version >/dev/null && echo pip");
    let look = |image| finish(scene.command().args(["--image", image, "code", "--", "sh", "look.sh"]));
    assert_eq!(look(interpreter_image()).ok(), "42\npip\n");
    assert_eq!(look("default").status, 127);

    let ask = |arguments: &[&str]| finish(&mut scene.cloister(arguments)).json();
    let measure = |image| ask(&["measure", "--tee=snp", "--json", "--image", image]);
    assert_ne!(measure(interpreter_image()), measure("default"));
    let contents = ask(&["image", "inspect", interpreter_image(), "--cyclonedx"])["components"].to_string();
    for package in ["deb/debian/jq@", "deb/debian/nodejs@", "pypi/pandas@", "pypi/numpy@", "npm/wabt@"] {
        assert!(contents.contains(&format!("pkg:{package}")), "{package}");
    }
}

#[test]
fn a_login_shell_is_quiet_and_home_user_is_the_work_folder() {
    let scene = Scene::new();
    scene.write("code/here", "found\n");
    let ran = finish(scene.command().args(["code", "--", "/bin/bash", "-l", "-c", "exec 2>&1; cat /home/user/here"]));
    assert!(ran.stderr.lines().all(|line| line.starts_with("cloister: attested")), "{ran:#?}");
    assert_eq!(ran.ok(), "found\n");
}

#[test]
fn a_recipe_and_its_lock_give_the_same_image_with_no_registry() {
    let (builder, first) = (Builder::new(), interpreter());
    let mut build = builder.command(&["--mirror=file:/absent", "--lock"]);
    build.arg(first.path(Part::Lock)).arg(examples().join("interpreter.toml"));
    let built = finish(build.envs([("TZ", "Asia/Tokyo"), ("PIP_NO_INDEX", "1"), ("npm_config_offline", "true")]));
    assert!(built.stderr.contains("installing wheels") && built.stderr.contains("packing the root"), "{built:#?}");
    assert_eq!(built.ok().trim(), first.digest().to_string());
}

#[test]
fn a_package_that_differs_from_the_lock_is_refused() {
    let (builder, lock) = (Builder::new(), json!(interpreter().lock().unwrap()));
    let small = lock["wheels"].as_array().unwrap().iter().position(|it| it["file"].to_string().contains("cycler-"));
    for (pointer, package) in [("/npm/0".into(), "csv-parse@"), (format!("/wheels/{}", small.unwrap()), "cycler==")] {
        let mut changed = lock.clone();
        changed.pointer_mut(&pointer).unwrap()["sha256"] = "ab".repeat(32).into();
        builder.write("lock", changed.to_string());
        let built = builder.build(&["--lock=lock", "--name=changed"]);
        let says = |line: &str| line.contains(package) && line.contains("does not have the hash in the lock file");
        assert!(built.status != 0 && built.stderr.lines().any(says), "{built:#?}");
    }
}

#[test]
fn a_recipe_that_cannot_be_built_as_it_stands_is_refused() {
    let builder = Builder::new();
    fs::copy(image().path(Part::Lock), builder.0.path().join("default.json")).unwrap();
    builder.refuses(&["absent.toml"], "cannot read absent.toml");
    for (recipe, option, cause) in [
        ("pip = ['six']", None, "needs a name"),
        ("name = 'a'\napt = ['jq']", None, "unknown field `apt`"),
        ("name = 'a'\npip = ['-r list.txt']", None, "no path, URL or option"),
        ("name = 'a'\noci = 'absent.tar'", None, "cannot use absent.tar as a root"),
        ("name = 'a'\npip = ['six']", Some("--lock=default.json"), "the lock file is for other packages"),
    ] {
        builder.write("recipe.toml", recipe);
        builder.refuses(&Vec::from_iter(["recipe.toml"].into_iter().chain(option)), cause);
    }
}

fn tar<'a>(files: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (name, contents) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_size(contents.len() as u64);
        tar.append_data(&mut header, name, contents).unwrap();
    }
    tar.into_inner().unwrap()
}

/// The default image's shell, then a layer that removes one file and writes `greeting`.
fn oci_archive(greeting: &str) -> Vec<u8> {
    let root = image().unpacked_root().unwrap();
    let read = |path: &str| fs::read(root.join(path)).unwrap();
    let (loader, libc) = ("lib/x86_64-linux-gnu/ld-linux-x86-64.so.2", "lib/x86_64-linux-gnu/libc.so.6");
    let lower = tar([
        ("opt/bin/sh", &read("bin/dash")[..]),
        ("lib64/ld-linux-x86-64.so.2", &read(loader)),
        (libc, &read(libc)),
        ("srv/removed", b""),
    ]);
    let upper = tar([("srv/.wh.removed", &b""[..]), ("srv/greeting", greeting.as_bytes())]);

    let mut blobs = Vec::new();
    let mut blob = |kind: &str, bytes: Vec<u8>| {
        let (digest, size) = (FileDigest::of(&bytes), bytes.len());
        blobs.push((format!("blobs/sha256/{digest}"), bytes));
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{digest}"), "size": size})
    };
    let bytes = |document: Value| document.to_string().into_bytes();
    let layers = [blob("layer.v1.tar", lower), blob("layer.v1.tar", upper)];
    let config = json!({
        "os": "linux",
        "architecture": "amd64",
        "config": {"Env": ["PATH=/opt/bin", "FLAVOUR=mint", "SIZE=small", "HOME=/root", "HTTPS_PROXY=elsewhere"]},
        "rootfs": {"type": "layers", "diff_ids": [layers[0]["digest"], layers[1]["digest"]]},
    });
    let config = blob("config.v1+json", bytes(config));
    let manifest = blob("manifest.v1+json", bytes(json!({"schemaVersion": 2, "config": config, "layers": layers})));
    blobs.push(("index.json".into(), bytes(json!({"schemaVersion": 2, "manifests": [manifest]}))));
    blobs.push(("oci-layout".into(), bytes(json!({"imageLayoutVersion": "1.0.0"}))));
    tar(blobs.iter().map(|(name, bytes)| (name.as_str(), &bytes[..])))
}

#[test]
fn an_oci_archive_is_the_root_and_its_lock_takes_no_other() {
    let (scene, first, second, archive) = (Scene::new(), Builder::new(), Builder::new(), oci_archive("good day\n"));
    for builder in [&first, &second] {
        builder.write("recipe.toml", "name = 'own'\noci = 'root.tar'");
        builder.write("root.tar", &archive);
    }
    let lock = second.0.path().join("lock.json");
    let digest = first.build(&["recipe.toml", "--write-lock", lock.to_str().unwrap()]).ok();

    let script = r#"read line </srv/greeting; echo $line /srv/* /usr/bin/py* $FLAVOUR $SIZE $HOME ${HTTPS_PROXY%%:*}"#;
    scene.write("code/look.sh", script);
    let mut run = scene.command();
    run.env("CLOISTER_CACHE", first.0.path()).args(["--image=own", "--env=SIZE=large", "code", "--", "sh", "look.sh"]);
    assert_eq!(finish(&mut run).ok(), "good day /srv/greeting /usr/bin/py* mint large /work http\n");

    let locked = ["recipe.toml", "--lock=lock.json"];
    second.refuses(&["--lock=lock.json", "--name=own"], "give the recipe that names its archive");
    second.write("root.tar", oci_archive("good bye\n"));
    second.refuses(&locked, "another OCI image");
    let mut changed = archive.clone();
    changed[memchr::memmem::find(&archive, b"good day").unwrap()] = b'G';
    second.write("root.tar", changed);
    second.refuses(&locked, "does not have the digest");
    second.write("root.tar", archive);
    assert_eq!(second.build(&locked).ok(), digest);
}

#[test]
fn only_this_releases_own_image_can_be_imported_as_the_default() {
    let scene = Scene::new();
    let elsewhere = |words: &[&str]| finish(scene.cloister(words).env("CLOISTER_CACHE", scene.path("cache")));
    finish(&mut scene.cloister(&["image", "export", "own.image"])).ok();
    let digest = elsewhere(&["image", "import", "own.image", "--name=default"]).ok();
    let listed = elsewhere(&["image", "list"]).ok();
    assert!(listed.contains(digest.trim()) && listed.contains("default"), "{listed}");

    let store = cloister_image::Store::open(scene.path("cache")).unwrap();
    let copy = store.find("default").unwrap();
    std::fs::write(copy.supervisor(), "another release's").unwrap();
    let other = store.adopt_changed(copy).unwrap();
    assert!(store.set_name("default", &other).unwrap_err().to_string().contains("this very release"));
}
