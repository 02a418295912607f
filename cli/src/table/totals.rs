//! Tells a spreadsheet's rows of totals from data.
//!
//! A name alone does not decide it, since a buffer may be called `sum`. Nor do the numbers, since a buffer
//! may be as large as those before it together.

use super::number;

const NAMES: &[&str] = &[
    "total",
    "totals",
    "subtotal",
    "subtotals",
    "grandtotal",
    "sum",
    "sums",
    "overall",
    "average",
    "σ",
    "∑",
    "summe",
    "gesamt",
    "gesamtsumme",
    "gesamtergebnis",
    "ergebnis",
    "somme",
    "totale",
    "totaal",
    "suma",
    "soma",
    "summa",
    "итого",
    "всего",
    "合计",
    "总计",
    "合計",
    "総計",
    "小计",
    "小計",
    "합계",
];

/// Whether a word of `label` names a total, as in `Grand Total:` but not in `total_loss` or `sum.1`.
fn names_a_total(label: &str) -> bool {
    let label = label.to_lowercase();
    let mut words =
        label.split(|letter: char| letter.is_whitespace() || "-:=*#()[]".contains(letter));
    words.any(|word| NAMES.contains(&word.trim_end_matches('.')))
}

pub enum Verdict {
    Data,
    /// It has a total's name, and each of its numbers is the sum of its column.
    Total,
    /// It has a total's name and size, but other numbers too.
    Ambiguous,
    /// It has a total's name, but not its size.
    NamedLikeTotal,
    /// Each of its numbers is the sum of its column, but it has no total's name.
    SumsLikeTotal,
}

/// The sums of some rows, for each column of numbers.
#[derive(Default)]
struct Sums {
    rows: u64,
    columns: Vec<u128>,
}

impl Sums {
    fn add(&mut self, numbers: &[&str]) {
        self.rows += 1;
        self.columns.resize(numbers.len(), 0);
        for (sum, text) in self.columns.iter_mut().zip(numbers) {
            *sum += u128::from(number::parse(text).unwrap_or(0));
        }
    }

    /// Whether the last number, which is the size, is its column's sum. A buffer is often as large as the one before
    /// it, so one row has a sum only for a row that lacks a number.
    fn matches_size(&self, numbers: &[&str]) -> bool {
        let size = numbers.last().and_then(|text| number::parse(text)).map(u128::from);
        (self.rows > 1 || numbers.contains(&""))
            && size.is_some()
            && size == self.columns.last().copied()
    }

    fn matches_all(&self, numbers: &[&str]) -> bool {
        let is_sum = |(text, &sum): (&&str, &u128)| {
            text.is_empty() || number::parse(text).map(u128::from) == Some(sum)
        };
        self.matches_size(numbers) && numbers.iter().zip(&self.columns).all(is_sum)
    }
}

#[derive(Default)]
pub struct Totals {
    whole: Sums,
    since_last_total: Sums,
}

impl Totals {
    /// Counts a row that is data. `numbers` are its cells in the columns of numbers.
    pub fn add(&mut self, numbers: &[&str]) {
        self.whole.add(numbers);
        self.since_last_total.add(numbers);
    }

    /// Judges a row, and counts it unless it is a total. `labels` are the cells that may have a total's name.
    pub fn judge(&mut self, labels: &[&str], numbers: &[&str]) -> Verdict {
        let is_named = labels.iter().any(|label| names_a_total(label));
        let sums = [&self.whole, &self.since_last_total];
        let verdict = match (is_named, sums.iter().any(|sums| sums.matches_all(numbers))) {
            (true, true) => {
                self.since_last_total = Sums::default();
                return Verdict::Total;
            }
            (true, false) if sums.iter().any(|sums| sums.matches_size(numbers)) => {
                Verdict::Ambiguous
            }
            (true, false) => Verdict::NamedLikeTotal,
            (false, true) => Verdict::SumsLikeTotal,
            (false, false) => Verdict::Data,
        };
        self.add(numbers);
        verdict
    }
}
