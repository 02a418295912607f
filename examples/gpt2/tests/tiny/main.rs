//! A tiny GPT-2, in each mode and on each backend, against PyTorch's losses.

mod disk;
#[cfg(feature = "hub")]
mod hub;

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use fencework_integration::lab::machine_file;
use fencework_integration::standin::{self, Config, Printed, run_isolated};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

/// What `reference.py` prints for `SIZES` and six steps, on the folder that `TEST_KEEP_MODEL` is made to name.
const PYTORCH: [f64; 6] = [3.465242, 3.126019, 2.853463, 2.675730, 2.569330, 2.407899];
const SIZES: [&str; 8] = ["--sequences", "8", "--length", "12", "--micro", "1", "--rate", "0.01"];
const MODES: [&str; 3] = ["data", "zero", "pipeline"];
const WIDTH: usize = 16;

/// Writes a model and a text. With `is_broken`, the place of the last token has no finite embedding.
fn write_model(folder: &Path, is_broken: bool) {
    let config = json!({"model_type": "gpt2", "vocab_size": 27, "n_positions": 16, "n_embd": WIDTH, "n_head": 2, "n_layer": 3, "layer_norm_epsilon": 1e-5, "bos_token_id": 0, "eos_token_id": 0});
    let words = Map::from_iter(
        ('a'..='z').chain(['Ġ']).zip(0..).map(|(letter, id)| (letter.to_string(), id.into())),
    );
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let tokenizer = json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": bytes, "decoder": bytes, "model": {"type": "BPE", "vocab": words, "merges": []}});
    let mut modules = vec![
        ("wte".to_owned(), vec![27, WIDTH]),
        ("wpe".into(), vec![16, WIDTH]),
        ("ln_f".into(), vec![WIDTH]),
    ];
    for block in 0..3 {
        let linear = [
            ("attn.c_attn", 1, 3),
            ("attn.c_proj", 1, 1),
            ("mlp.c_fc", 1, 4),
            ("mlp.c_proj", 4, 1),
        ];
        modules.extend(linear.map(|(name, inputs, outputs)| {
            (format!("h.{block}.{name}"), vec![inputs * WIDTH, outputs * WIDTH])
        }));
        modules.extend(["ln_1", "ln_2"].map(|name| (format!("h.{block}.{name}"), vec![WIDTH])));
    }
    let (mut tensors, mut count) = (Vec::new(), 0u32);
    for (name, shape) in modules {
        let bias = (!name.starts_with('w')).then(|| ("bias", vec![shape[shape.len() - 1]]));
        for (part, shape) in [("weight", shape)].into_iter().chain(bias) {
            let middle = f32::from(name.contains("ln_") && part == "weight");
            let numbers = (0..shape.iter().product()).map(|index: usize| {
                count += 1;
                let noise = (count.wrapping_mul(count).wrapping_mul(2_654_435_761) >> 16) as f32
                    / 65536.0
                    - 0.5;
                if is_broken && name == "wpe" && index == 11 * WIDTH {
                    f32::INFINITY
                } else {
                    middle + noise / 2.0
                }
            });
            tensors.push((
                format!("{name}.{part}"),
                Vec::from_iter(numbers.flat_map(f32::to_le_bytes)),
                shape,
            ));
        }
    }
    let views = tensors.iter().map(|(name, bytes, shape)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap())
    });
    fs::write(folder.join("model.safetensors"), safetensors::serialize(views, None).unwrap())
        .unwrap();
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(
        folder.join("text.txt"),
        "each device owns its streams and its pool and a free carries the fence of every use "
            .repeat(5),
    )
    .unwrap();
}

fn tiny() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    write_model(folder.path(), false);
    std::env::var_os("TEST_KEEP_MODEL").inspect(|kept| write_model(Path::new(kept), false));
    folder
}

fn command(folder: &Path, gpus: usize, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpt2"));
    command
        .current_dir(folder)
        .args(["text.txt", "--model", ".", "--json"])
        .args(SIZES)
        .args(arguments.split(' '));
    standin::inject(&mut command, &Config { gpus, ..standin::config() });
    command
}

#[track_caller]
fn summary(printed: &Printed) -> Value {
    assert!(printed.is_success, "{printed:?}");
    serde_json::from_str(printed.out.lines().last().unwrap()).unwrap()
}

#[track_caller]
fn check(mut command: Command, expected: &[f64], tolerance: f64) -> Value {
    let summary = summary(&run_isolated(&mut command));
    let losses = summary["losses"].as_array().unwrap();
    let is_near = losses.len() == expected.len()
        && losses
            .iter()
            .zip(expected)
            .all(|(loss, expected)| (loss.as_f64().unwrap() - expected).abs() <= tolerance);
    assert!(is_near, "{:?}: {summary}", Vec::from_iter(command.get_args()));
    summary
}

#[test]
fn each_mode_gives_pytorch_s_losses_on_each_backend() {
    let folder = tiny();
    fs::copy(machine_file("cube-mesh.xml"), folder.path().join("machine.xml")).unwrap();
    for (mode, graph) in MODES.into_iter().flat_map(|mode| [(mode, ""), (mode, " --graph")]) {
        for (gpus, place) in [
            (0, "--devices 1"),
            (0, "--devices 2"),
            (0, "--devices 4"),
            (4, "--devices 4"),
            (0, "--simulate machine.xml"),
        ] {
            check(
                command(folder.path(), gpus, &format!("--steps 6 --mode {mode} {place}{graph}")),
                &PYTORCH,
                1e-4,
            );
        }
    }
}

#[test]
fn bf16_weights_give_nearly_the_same_losses() {
    let folder = tiny();
    for (mode, gpus) in MODES.into_iter().flat_map(|mode| [(mode, 0), (mode, 2)]) {
        let summary = check(
            command(folder.path(), gpus, &format!("--steps 6 --mode {mode} --devices 2 --bf16")),
            &PYTORCH,
            0.02,
        );
        assert!(
            (summary["losses"][0].as_f64().unwrap() - PYTORCH[0]).abs() > 1e-5,
            "nothing was rounded"
        );
    }
}

#[test]
fn a_step_that_is_not_finite_changes_nothing() {
    for (mode, gpus) in MODES.into_iter().flat_map(|mode| [(mode, 0), (mode, 2)]) {
        let folder = tiny();
        write_model(folder.path(), true);
        let printed = run_isolated(&mut command(
            folder.path(),
            gpus,
            &format!("--steps 2 --mode {mode} --devices 2 --checkpoints saved --save-every 1"),
        ));
        assert_eq!(summary(&printed)["losses"], json!([null, null]));
        let [first, second] = [1, 2].map(|step| {
            fs::read(folder.path().join(format!("saved/step-{step}/rank-0-of-2.safetensors")))
                .unwrap()
        });
        let [first, second] =
            [&first, &second].map(|bytes| safetensors::SafeTensors::deserialize(bytes).unwrap());
        assert!(first.iter().all(|(name, tensor)| second.tensor(name).unwrap() == tensor));
        assert_eq!(first.tensor("updates").unwrap().data(), [0; 4]);
    }
}

#[test]
fn any_mode_resumes_from_any_other() {
    let folder = tiny();
    for (turn, (mode, devices)) in
        [("zero", 4), ("pipeline", 3), ("data", 2)].into_iter().enumerate()
    {
        let arguments = format!(
            "--steps {} --mode {mode} --devices {devices} --checkpoints saved",
            2 * turn + 2
        );
        check(command(folder.path(), 0, &arguments), &PYTORCH[2 * turn..][..2], 1e-4);
    }
}

/// `zero` wrote it on two devices, and it is never written anew.
#[test]
fn a_checkpoint_of_format_1_resumes() {
    let (folder, stored) = (tiny(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/format-1"));
    fs::create_dir(folder.path().join("saved")).unwrap();
    std::os::unix::fs::symlink(stored, folder.path().join("saved/step-2")).unwrap();
    check(command(folder.path(), 0, "--steps 6 --checkpoints saved"), &PYTORCH[2..], 1e-4);
}

#[test]
fn a_checkpoint_of_another_model_or_step_is_refused() {
    let folder = tiny();
    let run = |steps: u32| {
        run_isolated(&mut command(
            folder.path(),
            0,
            &format!("--steps {steps} --checkpoints saved --save-every 1"),
        ))
    };
    let file = |step: u32, name: &str| folder.path().join(format!("saved/step-{step}/{name}"));
    assert!(run(1).is_success);
    fs::write(file(1, ".fencework-killed.partial"), "").unwrap();
    assert!(
        run(2).out.contains("resuming after step 1")
            && !file(1, ".fencework-killed.partial").exists()
    );
    fs::copy(file(1, "rank-0-of-1.safetensors"), file(2, "rank-0-of-1.safetensors")).unwrap();
    assert!(run(3).err.contains("of another step"));
    write_model(folder.path(), true);
    assert!(run(3).err.contains("did not start from this --model"));
}

#[test]
fn a_job_resumes_after_a_rank_is_killed_in_a_checkpoint() {
    let folder = tiny();
    let rank = |rank: usize, arguments: &str| {
        let mut command = command(folder.path(), 4, &format!("--mode zero {arguments}"));
        command.envs(
            [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", 4)]
                .map(|(name, value)| (name, value.to_string())),
        );
        command.env("FENCEWORK_RENDEZVOUS", folder.path().join("meeting"));
        command
    };
    let job = |arguments: &str| {
        let ranks = std::thread::scope(|scope| {
            [0, 1, 2, 3]
                .map(|number| scope.spawn(move || run_isolated(&mut rank(number, arguments))))
                .map(|thread| thread.join().unwrap())
        });
        assert!(ranks.iter().all(|printed| printed.is_success), "{ranks:?}");
        summary(&ranks[0])
    };
    let mut ranks = [0, 1, 2, 3].map(|number| {
        rank(number, "--steps 100000 --checkpoints saved --save-every 1")
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    });
    // Rank 2 makes the folder of a step just before it writes there. Where the kill comes too late, its file is taken back.
    let step = |number: usize| folder.path().join(format!("saved/step-{number}"));
    while (0..4).any(|rank| !step(3).join(format!("rank-{rank}-of-4.safetensors")).exists())
        || !step(4).exists()
    {
        assert!(ranks[0].try_wait().unwrap().is_none());
        std::thread::sleep(Duration::from_millis(1));
    }
    ranks.rotate_left(2);
    ranks.iter_mut().for_each(|rank| _ = rank.kill().and(rank.wait()).unwrap());
    (4..)
        .map(step)
        .take_while(|step| step.exists())
        .for_each(|step| _ = fs::remove_file(step.join("rank-2-of-4.safetensors")));

    let (resumed, whole) = (job("--steps 6 --checkpoints saved"), job("--steps 6"));
    assert_eq!(
        (&resumed["first_step"], &resumed["losses"].as_array().unwrap()[..]),
        (&4.into(), &whole["losses"].as_array().unwrap()[3..])
    );
    assert!((whole["losses"][5].as_f64().unwrap() - PYTORCH[5]).abs() < 1e-4);
}

#[test]
fn bad_input_is_named() {
    let cases: [(&str, &[u8], &str, &str); 7] = [
        ("text.txt", b"too short", "--steps 1", "a sequence needs 13"),
        ("text.txt", b"caf\xe9", "--steps 1", "UTF-8"),
        ("config.json", br#"{"activation_function": "relu"}"#, "--steps 1", "activation_function"),
        ("tokenizer.json", b"{}", "--steps 1", "tokenizer.json"),
        ("model.safetensors", b"", "--steps 1", "model.safetensors"),
        ("other", b"", "--devices 3", "shared evenly"),
        ("other", b"", "--checkpoints other", "cannot make the folder other"),
    ];
    for (file, bytes, arguments, cause) in cases {
        let folder = tiny();
        fs::write(folder.path().join(file), bytes).unwrap();
        let printed = run_isolated(&mut command(folder.path(), 0, arguments));
        assert!(!printed.is_success && printed.err.contains(cause), "{printed:?}");
    }
}
