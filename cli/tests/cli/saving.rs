//! `--out`, and `predict` on what it saved.

use std::fs;

use crate::support::{ENDLESS, Site, TEST_ROWS, TRAIN};

#[test]
fn predict_agrees_with_the_test_metrics_of_train() {
    let site = Site::new();
    for args in ["--model lr", "--model fm --shards 3", "--model deepfm --dense allreduce"] {
        let report = site.train(&format!("--out model {args}"));
        let lines =
            site.script("cat test.csv | \"$0\" predict --from model --data /dev/stdin --keep label").output();
        let loss = |line: &str| match line.split_once(',').unwrap() {
            ("1", probability) => -probability.parse::<f64>().unwrap().ln(),
            (_, probability) => -(1.0 - probability.parse::<f64>().unwrap()).ln(),
        };
        let mean = lines.lines().map(loss).sum::<f64>() / TEST_ROWS as f64;
        assert!((mean - report["test_logloss"].as_f64().unwrap()).abs() < 1e-6, "{mean} against {report}");
    }
}

#[test]
fn kept_columns_are_quoted_as_needed() {
    let site = Site::new();
    site.train("--out model --model lr --max-steps 0");
    site.write("new.csv", "key,user,item,tags,price\nk1,u1,2,a,0.5\n\"a,\"\"b\"\"\",u2,,,\n\"x\ny\",u3,,,\n");
    let lines = site.run("predict --from model --data new.csv --keep key user").output();
    assert_eq!(lines, "k1,u1,0.5\n\"a,\"\"b\"\"\",u2,0.5\n\"x\ny\",u3,0.5\n");
    site.run("predict --from model --data new.csv --keep shop").assert_fails(2, &["new.csv", "shop"]);
}

#[test]
fn a_directory_that_cannot_be_written_is_found_before_training() {
    let site = Site::new();
    for out in ["train.csv", "train.csv/model"] {
        site.run(&format!("{ENDLESS} --out {out}")).assert_fails(2, &["cannot save", out]);
    }
}

#[test]
fn a_second_job_is_refused_the_same_directory() {
    let site = Site::new();
    let first = site.start(&format!("{ENDLESS} --out model"));
    first.await_training();
    site.run(&format!("{TRAIN} --out ./model/")).assert_fails(2, &["another job", "model"]);
    assert!(site.path("model/model.farpull.draft").exists());
}

#[test]
fn a_save_that_runs_out_of_room_leaves_the_old_model_whole() {
    let site = Site::new();
    site.train("--out model");
    site.write("model/notes.txt", "mine");
    let before = site.files("model");
    // The limit on file size would hit shared memory too.
    let ended = site.script("ulimit -f 8; exec \"$0\" train --data train.csv --transport tcp --out model");
    ended.assert_fails(1, &["cannot write", "model.farpull.draft", "unchanged"]);
    assert!(site.files("model") == before);
}

#[test]
fn a_bad_model_file_is_named() {
    let site = Site::new();
    let predict = || site.run("predict --from model --data test.csv");
    predict().assert_fails(2, &["\"model\"", "No such file"]);
    site.train("--out model");
    let whole = fs::read(site.path("model/model.farpull")).unwrap();
    let changed = |at: usize| [&whole[..at], &[whole[at] ^ 2], &whole[at + 1..]].concat();
    for (bytes, phrase) in [
        (whole[..whole.len() - 100].to_vec(), "cut short by 100 bytes"),
        (changed(whole.len() - 10), "checksum of its parameters"),
        (changed(40), "checksum of its manifest"),
        (changed(8), "format version 3"),
        (changed(0), "not a farpull model"),
    ] {
        site.write("model/model.farpull", bytes);
        predict().assert_fails(2, &["model/model.farpull", phrase]);
    }
}

#[test]
fn a_model_of_version_1_still_gives_its_predictions() {
    let site = Site::new();
    site.write("model.farpull", include_bytes!("../samples/v1/model.farpull"));
    site.write("rows.csv", include_str!("../samples/v1/rows.csv"));
    let lines = site.run("predict --from . --data rows.csv --keep expected").output();
    assert_eq!(lines.lines().count(), 4);
    for line in lines.lines() {
        let numbers: Vec<f64> = line.split(',').map(|cell| cell.parse().unwrap()).collect();
        assert!((numbers[0] - numbers[1]).abs() < 1e-6, "{line}");
    }
}
