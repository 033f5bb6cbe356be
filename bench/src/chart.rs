//! Bar charts, as SVG.

use maud::html;

use crate::report::Series;

const WIDTH: f64 = 720.0;
const NAME_WIDTH: f64 = 230.0;
const BAR_WIDTH: f64 = 400.0;
const ROW: f64 = 22.0;

/// Contestants side by side. Each panel of a chart has its own scale, from zero.
pub struct Panel {
    pub title: String,
    pub bars: Vec<(String, Series)>,
}

/// With commas between thousands.
fn label(value: f64) -> String {
    fn grouped(whole: u64) -> String {
        match whole {
            ..1000 => whole.to_string(),
            _ => format!("{},{:03}", grouped(whole / 1000), whole % 1000),
        }
    }
    match value.round() as u64 {
        ..100 => format!("{value:.1}"),
        whole => grouped(whole),
    }
}

/// A bar is the median of the runs, and the line through its end their range.
pub fn draw(panels: &[Panel]) -> String {
    let rows = |panel: &Panel| panel.bars.len() as f64 + 1.6;
    let top = |at: usize| ROW * panels[..at].iter().map(rows).sum::<f64>();
    let height = (top(panels.len()) + ROW / 2.0).round();
    let svg = html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(WIDTH) height=(height)
            viewBox={ "0 0 " (WIDTH) " " (height) } font-family="sans-serif" font-size="13" {
            rect width="100%" height="100%" fill="white" {}
            @for (at, Panel { title, bars }) in panels.iter().enumerate() {
                @let most = bars.iter().map(|(_, runs)| runs.summary()[2]).fold(0.0, f64::max);
                @let x = |value: f64| (NAME_WIDTH + BAR_WIDTH * value / most).round();
                text x="10" y=((top(at) + ROW).round()) font-weight="bold" { (title) }
                @for ((name, runs), row) in bars.iter().zip(2..) {
                    @let [least, median, most] = runs.summary();
                    @let y = (top(at) + ROW * f64::from(row)).round();
                    @let fill = if name.starts_with("phdfs") { "#1f6feb" } else { "#9aa4af" };
                    text x=(NAME_WIDTH - 8.0) y=(y) text-anchor="end" { (name) }
                    rect x=(NAME_WIDTH) y=(y - 12.0) width=(x(median) - NAME_WIDTH) height="16"
                        fill=(fill) {}
                    line x1=(x(least)) x2=(x(most)) y1=(y - 4.0) y2=(y - 4.0) stroke="black" {}
                    text x=(x(most) + 6.0) y=(y) { (label(median)) }
                }
            }
        }
    };
    svg.into_string() + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_start_at_zero_and_names_stay_text() {
        let bar = |name: &str, value| (name.to_owned(), Series::from_iter([value]));
        let bars = vec![bar("a <b>", 1000.0), bar("phdfs", 4000.0)];
        let svg = draw(&[Panel { title: "files/s".into(), bars }]);
        for part in ["a &lt;b&gt;", r#"width="100""#, r#"width="400""#, ">4,000<"] {
            assert!(svg.contains(part), "{part} is not in {svg}");
        }
    }

    #[test]
    fn labels_have_a_comma_between_all_thousands() {
        assert_eq!([2.54, 999.6, 1_002_030.0].map(label), ["2.5", "1,000", "1,002,030"]);
    }
}
