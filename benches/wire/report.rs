//! Markdown tables, progress lines and medians.

use std::fmt::Display;
use std::sync::LazyLock;
use std::time::Instant;

pub struct Table {
    title: String,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(title: impl Into<String>, columns: &[&str]) -> Self {
        let header = columns.iter().map(|column| column.to_string()).collect();
        // The first column names the row; the others hold numbers.
        let rule = (0..columns.len()).map(|at| if at == 0 { "---" } else { "---:" }.into());
        Self { title: title.into(), rows: vec![header, rule.collect()] }
    }

    pub fn row(&mut self, cells: impl Into<Vec<String>>) {
        let cells = cells.into();
        assert_eq!(cells.len(), self.rows[0].len(), "a row has one cell for each column");
        progress(cells.join(" | "));
        self.rows.push(cells);
    }

    /// Prints nothing when no row was selected.
    pub fn print(&self) {
        if self.rows.len() > 2 {
            println!("\n{}\n", self.title);
            self.rows.iter().for_each(|row| println!("| {} |", row.join(" | ")));
        }
    }
}

pub fn progress(message: impl Display) {
    static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
    eprintln!("[{:4} s] {message}", STARTED.elapsed().as_secs());
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}
