//! `fencework mem plan`.

use std::fs;
use std::path::Path;
use std::process::Command;

use fencework_integration::lab::{shared_data, skip};
use fencework_integration::standin::{Printed, run_isolated};

/// What it printed, and what it wrote.
fn plan_file(problem: &Path) -> (Printed, String) {
    let output = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_fencework"));
    let printed =
        run_isolated(command.args(["mem", "plan", "--output"]).args([output.path(), problem]));
    (printed, fs::read_to_string(output).unwrap())
}

fn plan(problem: &str) -> (Printed, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, problem).unwrap();
    plan_file(file.path())
}

/// The plan's height. It compares each buffer with all that start during its life.
fn checked_height(plan: &str) -> u64 {
    let numbers = |line: &str| {
        <[u64; 4]>::try_from(Vec::from_iter(
            line.split(',').skip(1).map(|cell| cell.parse().unwrap()),
        ))
        .unwrap()
    };
    let mut rows = Vec::from_iter(plan.lines().skip(1).map(numbers));
    rows.sort_unstable();
    for (index, &[_, upper, size, offset]) in rows.iter().enumerate() {
        let mut during = rows[index + 1..].iter().take_while(|later| later[0] < upper);
        assert!(
            during.all(|&[.., bytes, start]| start + bytes <= offset || offset + size <= start)
        );
    }
    rows.iter().map(|[.., size, offset]| offset + size).max().unwrap_or(0)
}

#[test]
fn rows_keep_their_order_and_gain_offsets() {
    let (printed, written) =
        plan("size;id;lower;upper\r\n8;a,b;2;4\r\n4;x;1;3\r\n8;y;0;2\r\n5;never;1;1\r\n");
    assert_eq!(
        written,
        "id,lower,upper,size,offset\n\"a,b\",2,4,8,0\nx,1,3,4,8\ny,0,2,8,0\nnever,1,1,5,0\n"
    );
    assert!(printed.out.starts_with("4 buffers take 12 bytes"), "{printed:?}");
}

#[test]
fn a_bad_row_is_named_and_nothing_is_written() {
    let huge = format!("b,0,1,{}", u64::MAX);
    for (row, cause) in [
        ("b,3,2,1", "line 3: `upper`"),
        ("a,0,1,1", "also on line 2"),
        ("b,0,1,-4", "line 3: `size`"),
        (&huge, "2^63"),
    ] {
        let (printed, written) = plan(&format!("id,lower,upper,size\na,0,1,1\n{row}\n"));
        assert!(
            !printed.is_success && printed.err.contains(cause) && written.is_empty(),
            "{printed:?}"
        );
    }
}

#[test]
fn constraints_that_it_cannot_keep_are_refused() {
    for column in ["alignment", "offset"] {
        let (printed, written) =
            plan(&format!("id,lower,upper,size,{column}\na,0,2,3,\nb,0,2,5,64\n"));
        assert!(printed.err.contains("line 3") && printed.err.contains(column), "{printed:?}");
        assert!(!printed.is_success && written.is_empty());
    }
}

#[test]
fn real_problems_come_near_their_bounds() {
    let Some(folder) = shared_data("alloc/static") else {
        return skip("the outside problems are absent");
    };
    for line in fs::read_to_string(folder.join("index.csv")).unwrap().lines().skip(1) {
        let cells = Vec::from_iter(line.split(','));
        let most = cells[3]
            .parse()
            .map_or(cells[2].parse::<u64>().unwrap() * 101 / 100, |capacity: u64| {
                capacity * 11 / 10
            });
        let written = plan_file(&folder.join(cells[0])).1;
        assert_eq!((written.lines().count() - 1).to_string(), cells[1]);
        assert!(checked_height(&written) <= most, "{line}");
        assert!(!cells[0].ends_with("A.csv") || written == plan_file(&folder.join(cells[0])).1);
    }
}

const TWO_BUFFERS: &str = "id,lower,upper,size\na,0,2,1024\nb,2,5,512\n";

#[track_caller]
fn assert_plans(problem: &str, summary: &str, note: &str) {
    let (printed, _) = plan(problem);
    assert!(printed.out.starts_with(summary), "{problem}: {printed:?}");
    assert!(printed.err.contains(note) && printed.err.is_empty() == note.is_empty(), "{printed:?}");
}

#[test]
fn an_id_may_begin_with_a_hash_and_a_comment_is_no_row() {
    let header = "id,lower,upper,size\n";
    assert_plans(
        &format!("{header}#1,0,2,4096\nb,0,2,512\n"),
        "2 buffers take 4608 bytes",
        "line 2",
    );
    assert_plans(
        &format!("# {TWO_BUFFERS}#\n# layers: 12, 24\n#a, b, c, \"d\n"),
        "2 buffers take 1024",
        "",
    );
    assert_plans("size,id,lower,upper\n#8,a,0,2\n4,b,0,2\n", "1 buffers take 4 bytes", "");
    for damaged in ["size,id,lower,upper\n#N/A,a,0,2\n", &format!("{header}#1,0,2\n")] {
        let (printed, _) = plan(damaged);
        assert!(!printed.is_success && printed.err.contains("error"), "{printed:?}");
    }
}

#[test]
fn a_total_is_never_planned_in_silence() {
    let rows = ["Total,2,7,1536", "Grand TOTAL:,,,1536", "Summe,2.0,7.0,1536.0", "#total,2,7,1536"];
    for total in rows {
        assert_plans(
            &format!("{TWO_BUFFERS}{total}\n"),
            "2 buffers take 1024",
            "line 4: it is a total",
        );
    }
    let grouped = "x Total,2,7,1536\nc,5,6,8\nd,6,7,8\ny Total,11,13,16\nTotal,13,20,1552\n";
    assert_plans(&format!("{TWO_BUFFERS}{grouped}"), "4 buffers take 1024", "it is a total");
    assert_plans(&format!("{TWO_BUFFERS}Yhteensä,2,7,1536\n"), "3 buffers", "has the sums");
    assert_plans(&format!("{TWO_BUFFERS}Total,2,7,1500\n"), "3 buffers", "named like a total");
    let (printed, _) = plan(&format!("{TWO_BUFFERS}Total,0,5,1536\n"));
    assert!(!printed.is_success && printed.err.contains("line 4: it has the name"), "{printed:?}");
}

#[test]
fn buffers_that_resemble_totals_are_planned() {
    assert_plans(&format!("{TWO_BUFFERS}total_loss,0,5,1536\n"), "3 buffers", "");
    assert_plans(&format!("{TWO_BUFFERS}joined,2,7,1536\nc,9,10,4\n"), "4 buffers", "");
    assert_plans("id,lower,upper,size\na,0,2,8\nsum,0,2,8\n", "2 buffers", "read as data");
}

#[test]
fn line_breaks_in_quotes_and_exact_exponents_are_read() {
    let (printed, written) = plan("id,lower,upper,size\n\"a\r\n\r\nb\",0E+00,2,1.0240e3\n```\n");
    assert_eq!(written, "id,lower,upper,size,offset\n\"a\n\nb\",0,2,1024,0\n", "{printed:?}");
    assert!(plan(&format!("{TWO_BUFFERS}\"c,0,1,1\nd,0,1,1\n")).0.err.contains("line 4: a quote"));
    assert!(plan(&format!("{TWO_BUFFERS}c,0,1,1.25E+01\n")).0.err.contains("whole number"));
}
