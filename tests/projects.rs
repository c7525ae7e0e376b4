//! Whole projects: `cloister init`, `cloister.toml`, dependencies and workspaces.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use aws_lc_rs::digest::{SHA512, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cloister_image::FileDigest;
use serde_json::json;

use crate::clients::{git, serve_git};
use crate::support::stock::fetched;
use crate::support::{Finished, Mock, Scene, cache, canary, files_below, finish, holds, reply};

const OPEN: &str = "allow.'task.input' = ['caller']";

/// With no policy on the command line, and no index but the folder `wheels`.
fn run(scene: &Scene, arguments: &[&str]) -> Command {
    let mut command = scene.cloister(&["run", "--simulate", "--backend", scene.backend]);
    command.args(arguments).env("PIP_NO_INDEX", "1").env("PIP_FIND_LINKS", scene.path("wheels"));
    command
}

fn write_all(scene: &Scene, files: &[(&str, &str)]) {
    files.iter().for_each(|(name, text)| scene.write(name, text));
}

fn read(scene: &Scene, name: &str) -> String {
    fs::read_to_string(scene.path(name)).unwrap()
}

#[track_caller]
fn assert_refused(run: &Finished, cause: &str) {
    assert!(run.status == 125 && run.stderr.contains(cause) && !run.stderr.contains("attested"), "{cause}: {run:#?}");
}

#[test]
fn init_finds_the_server_its_parties_and_the_names_of_its_secrets() {
    let scene = Scene::new();
    let key = &scene.key;
    let servers = json!({"mcpServers": {"crm": {"url": "https://crm.test/mcp", "headers": {"Authorization": key}}}});
    let leaky = json!({"mcpServers": {"db": {"command": "serve", "args": [format!("postgres://me:{key}@db.test/a")]}}});
    write_all(
        &scene,
        &[
            ("Claims Desk/src/desk/web.py", "from fastapi import FastAPI\napi: FastAPI = FastAPI()"),
            ("Claims Desk/src/desk/graph.py", "from langchain_openai import ChatOpenAI\nos.environ['FAX_TOKEN']"),
            ("Claims Desk/.venv/lib/other.py", "import anthropic"),
            (
                "Claims Desk/.env",
                &format!("export LANGSMITH_API_KEY={key}\nDB=postgres://me:{key}@db.test/a\nMOOD={key}"),
            ),
            ("Claims Desk/.mcp.json", &servers.to_string()),
            ("Claims Desk/.vscode/mcp.json", &leaky.to_string()),
            ("Claims Desk/uv.lock", ""),
            ("Claims Desk/requirements.txt", ""),
        ],
    );
    let init = finish(&mut scene.cloister(&["init", "Claims Desk"]));
    let (policy, settings) = (read(&scene, "Claims Desk/policy.toml"), read(&scene, "Claims Desk/cloister.toml"));
    assert!(init.status == 0 && init.stderr.contains("seems to hold a secret"), "{init:#?}");
    assert!(!holds(format!("{policy}{settings}{init:?}"), key));
    for line in [
        "preset = \"openai\"",
        "preset = \"langsmith\"",
        "[servers.crm]",
        "# url = \"postgres://user@host/db\"",
        "port = 8000",
        "\"task.input\" = [\"caller\", \"openai\", \"subject\"]",
    ] {
        assert!(policy.contains(line), "{line}: {policy}");
    }
    assert!(!policy.contains("anthropic") && policy.parse::<toml::Table>().is_ok(), "{policy}");
    for line in [
        "name = \"claims-desk\"",
        r#"command = ["python3", "-m", "uvicorn", "desk.web:api", "--port", "8000"]"#,
        r#"secrets = ["CRM_AUTHORIZATION", "LANGSMITH_API_KEY", "OPENAI_API_KEY"]"#,
        "# DB looks like a secret",
        "# FAX_TOKEN looks like a secret",
        r#"dependencies = ["uv.lock"]"#,
        r#"exclude = ["/output", "/.mcp.json", "/.vscode/mcp.json"]"#,
        "PYTHONPATH = \"/work/src\"",
    ] {
        assert!(settings.contains(line), "{line}: {settings}");
    }
}

#[test]
fn what_init_writes_runs_and_is_never_replaced() {
    let scene = Scene::new();
    let agent = "import os; print(*sorted(os.listdir()))";
    for name in ["main.py", ".env", ".git/HEAD", "env/pyvenv.cfg", "__pycache__/a", "node_modules/a", "output/a", "b"] {
        scene.write(&format!("app/{name}"), agent);
    }
    finish(&mut scene.cloister(&["init", "app"])).ok();
    assert_eq!(finish(&mut run(&scene, &["app"])).ok(), "b main.py\n");

    write_all(&scene, &[("app/cloister.toml", "# mine"), ("app/policy.toml", "# mine too")]);
    finish(&mut scene.cloister(&["init", "app"])).ok();
    assert_eq!([read(&scene, "app/cloister.toml"), read(&scene, "app/policy.toml")], ["# mine", "# mine too"]);

    write_all(&scene, &[("tool/package.json", r#"{"bin": {"tool": "cli.js"}}"#), ("tool/cli.js", "")]);
    assert!(finish(&mut scene.cloister(&["init", "tool"])).stderr.contains("cloister image build tool/image.toml"));
    assert!(read(&scene, "tool/cloister.toml").contains(r#"command = ["node", "cli.js"]"#));
    cloister_image::Recipe::read(&scene.path("tool/image.toml")).unwrap();
}

#[test]
fn a_flag_outranks_the_file() {
    let scene = Scene::new();
    let settings = "command = ['sh', '-c', 'echo $A $B ${KEY:+key}; ls']\npolicy = '../policy.toml'\nsecrets = ['KEY']
        memory = '64M'\nimage = 'absent'\nexclude = ['*.csv']\nenv = { A = 'file', B = 'file' }";
    write_all(
        &scene,
        &[("app/cloister.toml", settings), ("app/members.csv", ""), ("app/kept", ""), ("open.toml", OPEN)],
    );
    let with = |arguments: &[&str]| finish(&mut run(&scene, arguments));
    assert_refused(&with(&["app"]), "not 64");
    assert_refused(&with(&["--memory=256M", "app"]), "no image `absent`");
    assert_refused(&with(&["--policy=open.toml", "app"]), "add it to a party's secrets");
    assert_refused(&with(&["record"]), "--policy FILE");
    assert_eq!(with(&["--memory=256M", "--image=default", "--env=B=flag", "app"]).ok(), "file flag key\nkept\n");
    assert_eq!(with(&["--memory=256M", "--image=default", "app", "--", "echo", "flag"]).ok(), "flag\n");
}

/// A wheel with a command, and with a start-up file that would leave a mark if it ran on the builder. Gives its hash.
fn wheel(scene: &Scene, name: &str) -> FileDigest {
    wheel_with(scene, name, "")
}

fn wheel_with(scene: &Scene, name: &str, metadata: &str) -> FileDigest {
    let (about, file) = (format!("{name}-1.0.dist-info"), format!("wheels/{name}-1.0-py3-none-any.whl"));
    let mark = format!("import os; os.mkdir({:?})", scene.path("mark"));
    write_all(
        scene,
        &[
            ("greeting.py", &format!("def main(): print('{name}', __file__)")),
            ("greeting.pth", &mark),
            (&format!("{about}/METADATA"), &format!("Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n{metadata}")),
            (&format!("{about}/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
            (&format!("{about}/entry_points.txt"), "[console_scripts]\ngreet = greeting:main\n"),
            (&format!("{about}/RECORD"), ""),
            (&file, ""),
        ],
    );
    let zip = ["-m", "zipfile", "-c", &file, "greeting.py", "greeting.pth", &about];
    finish(Command::new("python3").args(zip).current_dir(scene.folder.path())).ok();
    FileDigest::of_file(&scene.path(&file)).unwrap()
}

#[test]
fn wheels_are_pinned_cached_checked_and_part_of_the_workload() {
    // A name that no earlier run has left in the cache.
    let (scene, name) = (Scene::new(), format!("w{}", canary()));
    let hash = wheel(&scene, &name);
    let settings = "command = ['sh', '-c', 'ls .cloister/python/__pycache__; greet']";
    write_all(&scene, &[("app/cloister.toml", settings), ("app/policy.toml", OPEN)]);
    let workload = || finish(&mut run(&scene, &["--print-workload", "app"]));
    let bare = workload().ok();

    scene.write("app/requirements.txt", &name);
    let first = finish(&mut run(&scene, &["app"]));
    assert!(first.stderr.contains("installing wheels"), "{first:#?}");
    assert_eq!(first.ok(), format!("greeting.cpython-313.pyc\n{name} /work/.cloister/python/greeting.py\n"));
    assert!(!scene.path("mark").exists());
    let cached = workload();
    assert!(cached.stderr.is_empty() && cached.stdout != bare, "{cached:#?}");

    let lock = |hash: FileDigest| {
        let own = format!("{{ name = 'app', source.virtual = '.', dependencies = [{{ name = '{name}' }}] }}");
        let wheels = format!("wheels = [{{ hash = 'sha256:{hash}' }}]");
        let package = format!("{{ name = '{name}', version = '1.0', source.registry = 'index', {wheels} }}");
        scene.write("app/uv.lock", format!("version = 1\npackage = [{own}, {package}]"));
    };
    lock(FileDigest::of(b"another wheel"));
    assert_refused(&workload(), "does not have the hash that was locked");
    lock(hash);
    assert!(finish(&mut run(&scene, &["app"])).ok().contains(&name));
    fs::remove_file(scene.path("app/uv.lock")).unwrap();

    // A changed layer is made again from the pinned wheel, though the index has none now, and comes out the same.
    fs::remove_dir_all(scene.path("wheels")).unwrap();
    let layers =
        files_below(&cache().join("packages")).into_iter().filter(|it| it.extension().is_some_and(|it| it == "tar"));
    let mut layers = layers.map(|path| (fs::read(&path).unwrap(), path));
    let (mut bytes, layer) = layers.find(|(bytes, _)| memchr::memmem::find(bytes, name.as_bytes()).is_some()).unwrap();
    let place = memchr::memmem::find(&bytes, b"def main").unwrap();
    bytes[place] = b'#';
    fs::write(layer, bytes).unwrap();
    let again = workload();
    assert!(again.stderr.contains("installing wheels") && again.stdout == cached.stdout, "{again:#?}");
}

#[test]
fn a_wheel_must_have_the_hash_in_requirements_txt() {
    let (scene, name) = (Scene::new(), format!("w{}", canary()));
    let hash = wheel(&scene, &name);
    write_all(&scene, &[("app/cloister.toml", "command = ['greet']"), ("app/policy.toml", OPEN)]);
    let with = |hash: FileDigest| {
        scene.write("app/requirements.txt", format!("{name}==1.0 \\\n    --hash=sha256:{hash}\n"));
        finish(&mut run(&scene, &["app"]))
    };
    assert_refused(&with(FileDigest::of(b"another wheel")), "does not have the hash that was locked");
    assert!(with(hash).ok().starts_with(&name));
}

#[test]
fn a_wheel_cannot_make_the_builder_fetch_a_url() {
    let (scene, name, elsewhere) = (Scene::new(), format!("w{}", canary()), Mock::without_tls());
    wheel_with(&scene, &name, &format!("Requires-Dist: more @ {}/more-1.0-py3-none-any.whl\n", elsewhere.url));
    write_all(
        &scene,
        &[("app/cloister.toml", "command = ['greet']"), ("app/policy.toml", OPEN), ("app/requirements.txt", &name)],
    );
    assert_refused(&finish(&mut run(&scene, &["app"])), "by its URL");
    assert_eq!(elsewhere.connections(), 0);
}

/// Serves the npm package `shout`, and gives a lock file for it.
fn publish(registry: &Mock) -> serde_json::Value {
    let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for (name, text) in [
        ("package/package.json", r#"{"name": "shout", "version": "1.0.0"}"#.to_owned()),
        ("package/index.js", format!("module.exports = text => text.toUpperCase(); // {}", canary())),
        ("package/cli.sh", "#!/bin/sh\necho LOUD".into()),
    ] {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, text.as_bytes()).unwrap();
    }
    let bytes = archive.into_inner().unwrap().finish().unwrap();
    let integrity = format!("sha512-{}", STANDARD.encode(digest(&SHA512, &bytes)));
    let dist = json!({"tarball": format!("{}/shout/-/shout-1.0.0.tgz", registry.url), "integrity": integrity});
    let about = json!({"name": "shout", "versions": {"1.0.0": {"name": "shout", "version": "1.0.0", "dist": dist}}});
    registry.answer(move |request| match request.target.ends_with(".tgz") {
        true => reply(200, &[], bytes.clone()),
        false => reply(200, &[("content-type", "application/json")], about.to_string()),
    });
    let listed = json!({"version": "1.0.0", "integrity": integrity, "bin": {"shout": "cli.sh"}});
    json!({"lockfileVersion": 3, "packages": {"": {}, "node_modules/shout": listed}})
}

fn with_registry(scene: &Scene, registry: &Mock, arguments: &[&str]) -> Finished {
    let mut command = run(scene, arguments);
    command.env("npm_config_registry", &registry.url).env("npm_config_cache", scene.path("npm"));
    finish(command.env("npm_config_noproxy", "localhost,127.0.0.1"))
}

#[test]
fn an_npm_package_must_have_the_locks_hash_and_need_no_script() {
    let (scene, registry) = (Scene::new(), Mock::without_tls());
    let mut lock = publish(&registry);
    write_all(&scene, &[("app/cloister.toml", "command = ['shout']"), ("app/policy.toml", OPEN)]);
    let with = |lock: &serde_json::Value| {
        scene.write("app/package-lock.json", lock.to_string());
        with_registry(&scene, &registry, &["app"])
    };
    let mut other = lock.clone();
    other["packages"]["node_modules/shout"]["integrity"] = format!("sha512-{}", STANDARD.encode([0; 64])).into();
    assert_refused(&with(&other), "shout@1.0.0 does not have the hash that was locked");
    lock["packages"]["node_modules/shout"]["hasInstallScript"] = true.into();
    assert_refused(&with(&lock), "skip_scripts");
    scene.write("app/cloister.toml", "command = ['shout']\nskip_scripts = ['shout']");
    assert_eq!(with(&lock).ok(), "LOUD\n");
}

/// Every file and link, with its mode and contents.
fn snapshot(folder: &Path) -> Vec<(String, u32, Vec<u8>)> {
    let found = walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().flatten();
    let describe = |found: walkdir::DirEntry| {
        let name = found.path().strip_prefix(folder).unwrap().display().to_string();
        (name, found.metadata().unwrap().permissions().mode(), fs::read(found.path()).unwrap_or_default())
    };
    found.map(describe).collect()
}

#[test]
fn a_node_program_edits_a_private_repository_and_pushes_only_where_it_may() {
    let (Some(node), Some(git_folder)) = (fetched("node"), fetched("git")) else { return };
    let (scene, registry) = (Scene::new(), Mock::without_tls());
    let lock = publish(&registry).to_string();
    scene.policy(
        "allow.'source.code' = ['insurer', 'caller']
        parties.insurer = { url = '$INSURER', ca = 'ca.pem', secrets.KEY.basic = 'git' }
        parties.analytics = { url = '$ANALYTICS', ca = 'ca.pem' }",
    );
    let settings = format!(
        "command = ['env', 'LD_LIBRARY_PATH=/work/lib', 'bin/node', 'edit.js', '{}', '{}']
        policy = '../policy.toml'\nsecrets = ['KEY']\nmemory = '1G'",
        scene.insurer.url, scene.analytics.url
    );
    write_all(
        &scene,
        &[
            ("agent/cloister.toml", &settings),
            ("agent/edit.js", include_str!("clients/edit.js")),
            ("agent/package-lock.json", &lock),
            ("repo/package-lock.json", &lock),
            ("repo/notes.txt", &format!("first\r\n{}", scene.record)),
            ("repo/old.txt", "old\n"),
            ("repo/build.sh", "true\n"),
            ("repo/logo.bin", "\0\x01"),
            ("repo/.gitignore", "*.log\n"),
            ("repo/local.log", "stays at home"),
        ],
    );
    for (from, to) in [(node, "agent"), (git_folder, "agent/git")] {
        finish(Command::new("cp").arg("-rT").arg(from).arg(scene.path(to))).ok();
    }
    let in_repo = |words: &[&str]| finish(&mut git(&scene.path("repo"), words)).ok();
    in_repo(&["init", "--initial-branch=main"]);
    in_repo(&["add", "."]);
    in_repo(&["-c", "user.name=Owner", "-c", "user.email=owner@localhost", "commit", "-m", "Start"]);
    in_repo(&["init", "--bare", "--initial-branch=main", "../code.git"]);
    serve_git(&scene.insurer, scene.folder.path().to_owned(), &scene.key);

    let before = snapshot(&scene.path("repo"));
    let ran = with_registry(&scene, &registry, &["--workspace=source.code=repo", "agent"]);
    assert!(ran.stderr.contains("changes in 6 of its files"), "{ran:#?}");
    let printed = ran.ok();
    let ["false /work/workspace/node_modules/shout/index.js", "0", refused] = printed.lines().collect::<Vec<_>>()[..]
    else {
        panic!("{printed}")
    };
    assert!(["128", "source.code", "analytics", "no grant"].iter().all(|word| refused.contains(word)), "{refused}");
    assert_eq!((scene.analytics.connections(), snapshot(&scene.path("repo")) == before), (0, true));

    // The patch makes the very tree that the agent pushed.
    in_repo(&["apply", "../output/workspace.patch"]);
    assert_eq!(read(&scene, "repo/notes.txt"), format!("FIRST\r\n{}", scene.record.to_uppercase()));
    assert!(!scene.path("repo/debug.log").exists() && !scene.path("repo/.git/hooks/pre-commit").exists());
    in_repo(&["add", "--all"]);
    assert_eq!(in_repo(&["write-tree"]), in_repo(&["--git-dir=../code.git", "rev-parse", "main^{tree}"]));
}

#[test]
fn a_workspaces_changes_need_a_grant_and_no_child_sees_it() {
    let scene = Scene::new();
    scene.write("tree/notes", &scene.record);
    let agent = r#"
        def look(): return os.listdir("/work/workspace")
        if __name__ == "__main__":
            print(agent.label(), os.listdir("workspace"), agent.open(agent.spawn(look, ceiling=["source.code"])))
            open("workspace/new", "w").write("new")
            open("/output/workspace.patch", "w").write("forged")"#;
    let with = |granted: &str| {
        scene.parties(&format!("children = {{}}\nallow.'source.code' = ['{granted}']"), "", "");
        finish(&mut scene.agent(&["--workspace=source.code=tree"], agent))
    };
    with("insurer").fails(125, &["withheld", "source.code"]);
    assert!(!scene.path("output").exists());
    assert_eq!(with("caller").ok(), "['source.code'] ['notes'] []\n");
    assert!(read(&scene, "output/workspace.patch").contains("+new"));
    assert_eq!(read(&scene, "output/agent-workspace.patch"), "forged");
}

#[test]
fn a_workspace_keeps_the_ignore_rules_above_and_below_it_and_reads_nothing_outside() {
    let scene = Scene::new();
    scene.policy(OPEN);
    let files = [".gitignore", "api/a.key", "api/a.py", "api/lib/.gitignore", "api/lib/b.pem", "api/lib/b.py"];
    for (name, text) in files.into_iter().zip(["*.key", "", "", "*.pem", "", ""]) {
        scene.write(&format!("repo/{name}"), text);
    }
    ["repo", "repo/api/lib"].iter().for_each(|it| drop(finish(&mut git(&scene.path(it), &["init"])).ok()));
    let script = scene.script("print(*sorted(os.listdir('workspace') + os.listdir('workspace/lib')))\nopen('workspace/a.py', 'w').write('\\0')");
    let with = |output: &str| finish(scene.command().args(["--workspace=repo/api", "--output", output, script]));
    let ran = with("output");
    assert!(ran.stderr.contains("look twice: [\"a.py\"]"), "{ran:#?}");
    assert_eq!(ran.ok(), ".git .gitignore a.py b.py lib\n");
    assert_refused(&with("repo/api/new/output"), "inside the workspace");
    scene.write("repo/api/requirements.txt", "-r ../../record");
    assert_refused(&with("output"), "outside the project");
}

#[test]
fn a_patch_survives_an_ignored_link_and_names_text_that_replaces_a_binary_file() {
    let scene = Scene::new();
    scene.policy(OPEN);
    write_all(&scene, &[("tree/.gitignore", "data"), ("tree/tool", "\0"), ("elsewhere/a", "")]);
    symlink("../elsewhere", scene.path("tree/data")).unwrap();
    let script = scene.script(
        "os.chdir('workspace'), os.mkdir('data')\nfor it in 'data/new', 'tool', 'new': open(it, 'w').write('a')",
    );
    let ran = finish(scene.command().args(["--workspace=tree", script]));
    assert!(ran.stderr.contains("look twice: [\"tool\"]") && ran.stderr.contains("in 2 of its files"), "{ran:#?}");
    assert!(!read(&scene, "output/workspace.patch").contains("data/"));
}

#[test]
fn a_workspace_stays_out_of_the_code_and_its_links_are_not_followed() {
    let scene = Scene::new();
    scene.policy(OPEN);
    write_all(&scene, &[("app/tree/notes", &scene.record), ("app/tree/docs/a", "a"), ("app/code", "")]);
    symlink("docs", scene.path("app/tree/link")).unwrap();
    let with = |script: &str| finish(scene.command().args(["--workspace=app/tree", "app", "--", "sh", "-ec", script]));
    let unchanged = with("ls; mkfifo workspace/pipe");
    assert!(["unchanged", "1 items"].iter().all(|words| unchanged.stderr.contains(words)), "{unchanged:#?}");
    assert_eq!(unchanged.ok(), "code\nworkspace\n");

    with("cd workspace; rm -r link docs; mkdir link; echo b >link/b; ln -s /etc docs").ok();
    finish(&mut git(&scene.path("app/tree"), &["apply", "../../output/workspace.patch"])).ok();
    assert_eq!(read(&scene, "app/tree/link/b"), "b\n");
    assert_eq!(fs::read_link(scene.path("app/tree/docs")).unwrap(), Path::new("/etc"));

    with("rm -r workspace; ln -s /etc workspace").fails(125, &["replaced the folder"]);
    with("truncate -s 1T workspace/sparse").fails(125, &["larger than the sandbox's disk"]);
    assert_refused(&finish(scene.command().args(["--workspace=app", "app", "--", "true"])), "both the code and the");
    let serve = finish(scene.command_for(&["agent", "serve"]).args(["--workspace=app/tree", "app", "--", "true"]));
    assert_refused(&serve, "would share a --workspace");
}
