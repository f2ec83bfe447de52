//! Draws the CPU ratios of the production clusters as SVG: a dot for each, in the order of their values' sizes.

use super::chart::{COLOURS, INK, begin, text};

const LEFT: f64 = 45.0;
const TOP: f64 = 40.0;
const PLOT: (f64, f64) = (816.0, 150.0);
const PANEL_HEIGHT: f64 = 235.0;
const GRID: [f64; 11] = [0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0];

pub struct Dot {
    pub cluster: u32,
    pub value_bytes: usize,
    /// Its place in the legend.
    pub series: usize,
    pub ratio: f64,
}

/// The scale is logarithmic, so that twice and half the cost lie equally far from level.
fn draw_panel(top: f64, title: &str, dots: &[Dot]) -> String {
    let mut columns: Vec<_> = dots.iter().map(|dot| (dot.value_bytes, dot.cluster)).collect();
    columns.sort_unstable();
    columns.dedup();
    let ratios = || dots.iter().map(|dot| dot.ratio);
    let (low, high) = (ratios().fold(1.0, f64::min) / 1.1, ratios().fold(1.5, f64::max) * 1.1);
    let x = |column: usize| LEFT + PLOT.0 * (column as f64 + 0.5) / columns.len() as f64;
    let y = |ratio: f64| top + 25.0 + PLOT.1 * (high / ratio).ln() / (high / low).ln();

    let mut svg = text(10.0, top + 14.0, "font-size='13' font-weight='bold'", title);
    for line in GRID.into_iter().filter(|line| (low..high).contains(line)) {
        let opacity = if line == 1.0 { 1.0 } else { 0.3 };
        svg += &format!("<path d='M{LEFT} {:.1}h{}' stroke='{INK}' opacity='{opacity}'/>\n", y(line), PLOT.0);
        svg += &text(LEFT - 6.0, y(line) + 4.0, "text-anchor='end'", &line.to_string());
    }
    for (column, &(value_bytes, cluster)) in columns.iter().enumerate() {
        let (x, label_y) = (x(column), y(low) + 6.0);
        let upright = format!("font-size='10' text-anchor='end' transform='rotate(-90 {x:.0} {label_y:.0})'");
        svg += &text(x, label_y + 3.0, &upright, &value_bytes.to_string());
        for dot in dots.iter().filter(|dot| dot.cluster == cluster) {
            let (y, colour) = (y(dot.ratio), COLOURS[dot.series]);
            svg += &format!("<circle cx='{x:.1}' cy='{y:.1}' r='3.5' fill='{colour}'/>\n");
        }
    }
    svg
}

pub fn draw(legend: [&str; 2], panels: &[(String, Vec<Dot>)], caption: &str) -> String {
    let (width, height) = (LEFT + PLOT.0 + 10.0, TOP + PANEL_HEIGHT * panels.len() as f64 + 15.0);
    let mut svg = begin("CPU ratios under production traffic", (width, height), legend);
    for (row, (title, dots)) in panels.iter().enumerate() {
        svg += &draw_panel(TOP + PANEL_HEIGHT * row as f64, title, dots);
    }
    svg + &text(10.0, height - 10.0, "font-size='11'", caption) + "</svg>\n"
}
