#include "tools/report/page.h"

#include <fmt/format.h>

#include <array>

#include "policy/base/files.h"
#include "policy/base/text.h"
#include "tools/report/summary.h"

namespace gpuguard::report {
namespace {

constexpr std::size_t kMostRuns = 8;
constexpr std::size_t kMostFlames = 500;
constexpr std::size_t kLongestName = 200;
constexpr std::array kColours{"#2a78c2", "#e08a1e", "#2e9d6b", "#9463c4",
                              "#c2527f", "#7a8a2a", "#27a3b3", "#8a6a4f"};

constexpr std::string_view kHead = R"(<!DOCTYPE html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width"><title>gpuguard report</title><style>
body{font:15px/1.45 system-ui,sans-serif;max-width:1000px;margin:24px auto;padding:0 16px;color:#1c2430;background:#fff}
h1{font-size:22px;margin:28px 0 2px}h2{font-size:15px;margin:20px 0 6px}p{margin:2px 0}
svg{width:100%;font-size:12px}svg text{fill:#566070}.grid{stroke:#e3e7ed}.limit{stroke:#c62f2f;stroke-dasharray:6 4}
svg .red{fill:#c62f2f}.key{margin-right:16px;font-size:13px;white-space:nowrap}
td{padding:1px 12px 1px 0;vertical-align:top;font:13px/1.5 ui-monospace,monospace;overflow-wrap:anywhere}
td:first-child{text-align:right;white-space:nowrap;width:90px}
.flames,.flames div{display:flex}.flames .call{flex-direction:column;min-width:0}
.call>span{font:12px/20px ui-monospace,monospace;white-space:nowrap;overflow:hidden;text-overflow:ellipsis;
text-indent:4px;margin:0 1px 1px 0;background:#dfe5ec}.call>.own{background:#ffc46b}.call>.python{background:#cfe4f7}
.call>span:hover{outline:1px solid #1c2430}</style>
)";

std::string escaped(std::string_view name) {
  std::string html;
  for (const char c : printable(name.substr(0, kLongestName))) {
    html += std::string_view("<>&\"'").find(c) == std::string_view::npos ? std::string{c}
                                                                         : fmt::format("&#{};", int{c});
  }
  return html;
}

class Chart {
 public:
  explicit Chart(const Run& run)
      : run_(run),
        top_(std::max<Bytes>({run.peak, run.limit, 1})),
        span_(std::max<std::uint64_t>(minus(run.last_time, run.first_time), 1)) {}

  [[nodiscard]] std::string html() const {
    std::string svg = R"(<svg viewBox="0 0 1000 270" role="img" aria-label="Memory over time">)" + grid();
    svg += fmt::format(R"(<path d="{}V{}Z" fill="#dfe5ec" stroke="#8894a4"/>)", path(run_.timeline), y(0));
    std::string keys = key("#8894a4", "the whole job");

    std::vector<const Holder*> holders;
    for (const Holder& holder : run_.holders) holders.push_back(&holder);
    std::ranges::stable_sort(holders, std::greater{}, &Holder::peak);
    for (std::size_t i = 0; i < std::min(holders.size(), kColours.size()); ++i) {
      svg += fmt::format(R"(<path class="process" d="{}" fill="none" stroke="{}" stroke-width="1.6"/>)",
                         path(holders[i]->timeline), kColours[i]);
      keys += key(kColours[i], fmt::format("{} {}", holders[i]->name, holders[i]->pid));
    }
    if (holders.size() > kColours.size())
      keys +=
          key("#fff", fmt::format("{} smaller processes are not drawn", holders.size() - kColours.size()));
    if (run_.limit != 0) {
      svg += fmt::format(
          R"(<path class="limit" d="M{0} {1:.1f}H{2}"/><text class="red" x="{3}" y="{4:.1f}">limit {5}</text>)",
          kLeft, y(run_.limit), kRight, kLeft + 6, y(run_.limit) - 5, format_bytes(run_.limit));
    }
    for (const auto& mark : run_.refusal_marks.steps()) {
      svg += fmt::format(R"(<circle class="red" cx="{:.1f}" cy="{:.1f}" r="4.5"/>)", x(mark.time),
                         y(mark.highest));
    }
    if (run_.refusal_count != 0)
      keys += R"(<span class="key"><span style="color:#c62f2f">&#9679;</span> a refusal</span>)";
    return svg + "</svg><p>" + keys + "</p>";
  }

 private:
  static constexpr int kLeft = 70;
  static constexpr int kRight = 975;

  [[nodiscard]] double x(std::uint64_t time) const {
    return kLeft +
           static_cast<double>(minus(time, run_.first_time)) / static_cast<double>(span_) * (kRight - kLeft);
  }
  [[nodiscard]] double y(Bytes size) const {
    return 245 - static_cast<double>(size) / static_cast<double>(top_) * 222;
  }

  [[nodiscard]] std::string grid() const {
    std::string svg;
    for (unsigned quarter = 0; quarter <= 4; ++quarter) {
      const Bytes size = top_ / 4 * quarter;
      svg += fmt::format(
          R"(<path class="grid" d="M{0} {1:.1f}H{2}"/><text x="{3}" y="{1:.1f}" dy="4" text-anchor="end">{4}</text>)",
          kLeft, y(size), kRight, kLeft - 6, format_bytes(size));
      svg += fmt::format(R"(<text x="{:.1f}" y="263" text-anchor="middle">{}</text>)",
                         x(run_.first_time + span_ / 4 * quarter), duration_text(span_ / 4 * quarter));
    }
    return svg;
  }

  [[nodiscard]] std::string path(const Timeline& timeline) const {
    std::string moves =
        fmt::format("M{:.1f} {}", x(timeline.steps().empty() ? 0 : timeline.steps()[0].time), y(0));
    for (const auto& step : timeline.steps())
      moves += fmt::format("H{:.1f}V{:.1f}V{:.1f}", x(step.time), y(step.highest), y(step.last));
    return moves;
  }

  static std::string key(const char* colour, const std::string& name) {
    return fmt::format(R"(<span class="key"><span style="color:{}">&#9632;</span> {}</span> )", colour,
                       escaped(name));
  }

  const Run& run_;
  Bytes top_;
  std::uint64_t span_;
};

struct Flame {
  Bytes size = 0;
  const char* style = "";
  std::map<std::string, Flame> callees;

  Flame& add(const std::string& name, const char* with_style, Bytes bytes) {
    Flame& callee = callees[name];
    callee.size += bytes;
    callee.style = with_style;
    return callee;
  }
};

Flame flames_of(const Run& run) {
  constexpr std::size_t kDeepest = 64;
  Flame root;
  for (const auto& [stack, site] : run.sites) {
    const Bytes size = run.at_peak(site);
    if (size == 0) continue;
    root.size += size;
    Flame* flame = &root;
    // Under Python, a framework's dozens of native frames are one step: its library.
    const auto& frames = stack->python.empty() ? stack->native : stack->python;
    for (std::size_t depth = std::min(frames.size(), kDeepest); depth-- > 0;) {
      flame = &flame->add(frames[depth],
                          stack->python.empty()                ? ""
                          : is_installed_python(frames[depth]) ? "python"
                                                               : "own",
                          size);
    }
    if (!stack->python.empty() || frames.empty()) flame->add(stack->library(), "", size);
  }
  if (run.peak > root.size) root.add(kOverhead, "", run.peak - root.size);
  root.size = std::max(root.size, run.peak);
  return root;
}

void draw_callees(std::string& html, const Flame& flame, Bytes smallest, std::size_t& room) {
  std::vector<const std::pair<const std::string, Flame>*> callees;
  for (const auto& callee : flame.callees) {
    if (callee.second.size > smallest) callees.push_back(&callee);
  }
  std::ranges::stable_sort(callees, std::greater{}, [](const auto* callee) { return callee->second.size; });
  for (const auto* entry : callees) {
    if (room == 0) return;
    --room;
    const auto& [name, callee] = *entry;
    const bool is_python = *callee.style != '\0';
    html += fmt::format(
        R"(<div class="call" style="width:{:.3f}%"><span class="{}" title="{}: {}">{}</span><div>)",
        100.0 * static_cast<double>(callee.size) / static_cast<double>(flame.size), callee.style,
        format_bytes(callee.size), escaped(name), escaped(is_python ? file_name(name) : name));
    draw_callees(html, callee, smallest, room);
    html += "</div></div>";
  }
}

std::string as_html(const Table& table) {
  if (table.rows.empty()) return "";
  std::string html = "<h2>" + table.title + "</h2><table>";
  for (const auto& [figure, name] : table.rows)
    html += fmt::format("<tr><td>{}<td>{}", figure, escaped(name));
  return html + "</table>\n";
}

}  // namespace

std::string as_page(const Analysis& analysis) {
  std::string html(kHead);
  const auto runs = analysis.runs();
  for (std::size_t i = 0; i < std::min(runs.size(), kMostRuns); ++i) {
    const Summary summary = summarise(*runs[i]);
    html += fmt::format(
        "<h1>{}</h1><p>{}</p><p>{}</p>\n<h2>Memory over time</h2>{}\n<h2>What held the peak</h2><div "
        "class=\"flames\">",
        escaped(summary.title), summary.headline, summary.suggestion, Chart(*runs[i]).html());
    std::size_t room = kMostFlames;
    draw_callees(html, flames_of(*runs[i]), runs[i]->peak / 400, room);
    html += "</div>\n";
    for (const Table& table : summary.tables) html += as_html(table);
  }
  if (runs.empty()) html += "<p>No GPU memory was taken.</p>";
  if (runs.size() > kMostRuns)
    html +=
        fmt::format("<p>{} smaller runs are in the terminal's summary only.</p>", runs.size() - kMostRuns);
  return html + as_html(failures_of(analysis)) + "</html>\n";
}

}  // namespace gpuguard::report
