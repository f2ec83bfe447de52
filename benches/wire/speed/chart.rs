//! Draws rows of line charts as SVG: two servers against the number of threads.

/// The rival's and ours. Mid tones, which read on white and on near-black.
pub const COLOURS: [&str; 2] = ["#9aa0a6", "#2f81f7"];
pub const INK: &str = "#768390";
/// A panel's plot, and the cell that holds it with its labels.
const PLOT: (f64, f64) = (180.0, 150.0);
const CELL: (f64, f64) = (250.0, 250.0);
const TOP: f64 = 40.0;
/// Labels of the thread counts are at least this far apart.
const LABEL_WIDTH: f64 = 22.0;

pub struct Panel {
    name: &'static str,
    /// By rising thread count.
    points: Vec<(usize, [f64; 2])>,
}

pub fn text(x: f64, y: f64, attributes: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x='{x:.0}' y='{y:.0}' {attributes}>{words}</text>\n")
}

/// A round distance between the lines of a grid that reaches `largest` in at most five steps.
fn grid_step(largest: f64) -> f64 {
    let unit = 10f64.powf((largest / 5.0).log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|it| it * unit).find(|step| 5.0 * step >= largest).unwrap_or(10.0 * unit)
}

impl Panel {
    pub fn new(name: &'static str) -> Self {
        Self { name, points: Vec::new() }
    }

    pub fn add(&mut self, threads: usize, values: [f64; 2]) {
        self.points.push((threads, values));
    }

    /// Both axes are linear and start at zero, so linear scaling is a straight line from the corner.
    fn draw(&self, left: f64, top: f64) -> String {
        let largest = self.points.iter().flat_map(|&(_, values)| values).fold(5.0, f64::max);
        let most_threads = self.points.last().map_or(1, |&(threads, _)| threads);
        let step = grid_step(largest);
        let steps = (largest / step).ceil();
        let x = |threads: usize| left + PLOT.0 * threads as f64 / most_threads as f64;
        let y = |value: f64| top + PLOT.1 * (1.0 - value / (steps * step));

        let centred = "text-anchor='middle'";
        let mut svg = text(left + PLOT.0 / 2.0, top - 12.0, centred, self.name);
        svg += &text(left + PLOT.0 / 2.0, y(0.0) + 32.0, centred, "threads");
        for value in (0..=steps as u32).map(|line| f64::from(line) * step) {
            svg += &format!("<path d='M{left} {:.1}h{}' stroke='{INK}' opacity='0.3'/>\n", y(value), PLOT.0);
            svg += &text(left - 6.0, y(value) + 4.0, "text-anchor='end'", &format!("{value:.0}"));
        }
        let mut labelled = f64::INFINITY;
        for &(threads, _) in self.points.iter().rev() {
            if labelled - x(threads) >= LABEL_WIDTH {
                labelled = x(threads);
                svg += &text(labelled, y(0.0) + 16.0, centred, &threads.to_string());
            }
        }
        for (server, colour) in COLOURS.into_iter().enumerate() {
            let mut line = String::new();
            for (x, y) in self.points.iter().map(|&(threads, values)| (x(threads), y(values[server]))) {
                line += &format!("{x:.1},{y:.1} ");
                svg += &format!("<circle cx='{x:.1}' cy='{y:.1}' r='3' fill='{colour}'/>\n");
            }
            svg += &format!("<polyline points='{line}' fill='none' stroke='{colour}' stroke-width='2'/>\n");
        }
        svg
    }
}

/// The start of a picture, with a legend for the two colours.
pub fn begin(title: &str, (width, height): (f64, f64), legend: [&str; 2]) -> String {
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' viewBox='0 0 {width} {height}' \
         role='img' font-family='Arial, sans-serif' font-size='12' fill='{INK}'>\n<title>{title}</title>\n"
    );
    for ((name, colour), left) in legend.into_iter().zip(COLOURS).zip([10.0, 140.0]) {
        svg += &format!("<rect x='{left}' y='10' width='14' height='14' rx='2' fill='{colour}'/>\n");
        svg += &text(left + 20.0, 22.0, "", name);
    }
    svg
}

pub fn draw<const N: usize>(servers: [&str; 2], rows: &[(&str, [Panel; N])], caption: &str) -> String {
    let (width, height) = (CELL.0 * N as f64 + 10.0, TOP + CELL.1 * rows.len() as f64 + 20.0);
    let mut svg = begin("Scaling with threads", (width, height), servers);
    for (row, (title, panels)) in rows.iter().enumerate() {
        let top = TOP + CELL.1 * row as f64;
        svg += &text(10.0, top + 14.0, "font-size='13' font-weight='bold'", title);
        svg.extend(
            panels.iter().enumerate().map(|(at, panel)| panel.draw(60.0 + CELL.0 * at as f64, top + 50.0)),
        );
    }
    svg + &text(10.0, height - 10.0, "font-size='11'", caption) + "</svg>\n"
}
