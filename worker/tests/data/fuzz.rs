//! Damaged files are read whole or refused, and never cause a panic.

use farpull_worker::data::Stream;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;

const SEEDS: [&str; 3] = [
    "label,user,tags,x\n1,7,a|b,1.5\n0,\"q,\"\"r\n\",é,-2\r\n1,12.0,,\n",
    "title\nx;click\n1,5;yes\n;no\n2e3;1\n",
    "# c\n+1 qid:2 3:1 10:250.5\n-1 3:-4 4095:2 # d\n",
];
const PIECES: [&[u8]; 22] = [
    b"\"",
    b"\"\"",
    b",",
    b";",
    b"\t",
    b"|",
    b"\n",
    b"\r",
    b" ",
    b":",
    b"#",
    b".",
    b"-",
    b"0",
    b"e",
    b"\0",
    b"\xff",
    b"\xef\xbb\xbf",
    b"1e308",
    b"1e-320",
    b"nan",
    b"99999999999999999999",
];

fn mutate(content: &mut Vec<u8>, random: &mut SmallRng) {
    let start = random.random_range(0..=content.len());
    let end = (start + random.random_range(0..3)).min(content.len());
    let piece = match random.random_range(0..6) {
        0 => Vec::new(),
        1 => vec![random.random()],
        _ => PIECES[random.random_range(0..PIECES.len())].to_vec(),
    };
    content.splice(start..end, piece);
}

#[test]
fn mutated_files_are_read_whole_or_refused() {
    let (folder, mut random) = (Folder::new(), SmallRng::seed_from_u64(1));
    let schemas = SEEDS.map(|seed| folder.scan(seed).unwrap().schema().clone());
    let mut accepted = 0;
    for round in 0..3000 {
        let seed = SEEDS[round % SEEDS.len()];
        let mut content = if round % 10 == 0 { gzip(seed) } else { seed.into() };
        (0..random.random_range(1..4)).for_each(|_| mutate(&mut content, &mut random));
        let (path, shown) = (folder.write("train", &content), content.escape_ascii());
        let mut stream = Stream::open(&[&path], &schemas[round % SEEDS.len()], &[]).unwrap();
        let streamed = stream.next_into(100, &mut Batch::default());
        let scanned = scan(&[&path], &Options::default());
        for error in [streamed.as_ref().err(), scanned.as_ref().err()].into_iter().flatten() {
            assert!(
                error.is_bad_input() && !error.to_string().contains(char::is_control),
                "{shown}: {error}"
            );
        }
        let Ok(dataset) = scanned else { continue };
        accepted += 1;
        let batch = try_load(&dataset, IN_ORDER).unwrap_or_else(|error| panic!("{shown}: {error}")).remove(0);
        let shape = dataset.schema().shape();
        assert_eq!(batch.rows as u64, dataset.rows(), "{shown}");
        assert_eq!(
            (bags(&batch).len(), batch.numeric.len()),
            (batch.rows * shape.fields, batch.rows * shape.numeric)
        );
        assert!(batch.numeric.iter().chain(&batch.weights).all(|value| value.abs() <= 8.0), "{shown}");
        let stored = serde_json::to_string(&dataset).unwrap();
        assert_eq!(serde_json::from_str::<Dataset>(&stored).unwrap(), dataset, "{shown}");
    }
    assert!(accepted > 300, "only {accepted} files reached the loader");
}
