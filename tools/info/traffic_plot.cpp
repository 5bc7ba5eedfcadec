#include "tools/info/traffic_plot.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/log.h"
#include "tools/info/report.h"

namespace dapple::info {
namespace {

constexpr int64_t max_cells_per_side = 128;
constexpr int64_t max_labels_per_side = 16;
constexpr int64_t max_cells_with_values = 8;
constexpr size_t max_label_length = 24;

// The layout, in pixels.
constexpr double matrix_left = 250;
constexpr double matrix_top = 120;
constexpr double matrix_size = 560;
constexpr double legend_left = matrix_left + matrix_size + 30;
constexpr double legend_height = 240;
constexpr double image_width = legend_left + 130;
constexpr double image_height = matrix_top + matrix_size + 50;

constexpr std::string_view missing_rank_style = R"(fill="#b3261e")";

std::string escape_xml(std::string_view text) {
  std::string result;
  for (const char byte : escape_invalid_utf8(log::escape_control_characters(text))) {
    if (byte == '<' || byte == '>' || byte == '&') {
      result += std::format("&#{};", int{byte});
    } else {
      result += byte;
    }
  }
  return result;
}

/// Keeps the end of a long name, which is where the hosts of a cluster differ.
std::string shorten_label(std::string_view text) {
  if (text.size() <= max_label_length) return std::string{text};
  text.remove_prefix(text.size() - max_label_length + 1);
  while (!text.empty() && (text.front() & 0xc0) == 0x80) text.remove_prefix(1);
  return std::format("…{}", text);
}

/// From light blue at 0 to dark blue at 1.
std::string format_color(double level) {
  const auto interpolate = [&](int light, int dark) {
    return std::lround(std::lerp(light, dark, level));
  };
  return std::format("#{:02x}{:02x}{:02x}", interpolate(0xd6, 0x08), interpolate(0xe6, 0x30),
                     interpolate(0xf4, 0x6b));
}

class TrafficPlot {
 public:
  explicit TrafficPlot(const JobModel& job) : job_{job} {
    // A process's index on the axes is its rank. Processes without a rank follow the ranks.
    int64_t index_count = job.rank_count;
    std::vector<int64_t> indices;
    for (const JobProcess& process : job.processes) {
      indices.push_back(process.rank ? *process.rank : index_count++);
      processes_[indices.back()] = &process;
    }
    index_count_ = index_count;
    block_size_ = (index_count + max_cells_per_side - 1) / max_cells_per_side;
    side_ = (index_count + block_size_ - 1) / block_size_;
    cell_size_ = matrix_size / static_cast<double>(side_);
    for (const auto& [ends, link] : job.links) {
      if (link.bytes.value == 0) continue;
      cells_[{indices[ends.first] / block_size_, indices[ends.second] / block_size_}] +=
          link.bytes.value;
    }
    for (const auto& [position, bytes] : cells_) {
      min_bytes_ = std::min(min_bytes_, static_cast<double>(bytes.value));
      max_bytes_ = std::max(max_bytes_, static_cast<double>(bytes.value));
    }
    // A narrower scale would make nearly equal values look very different.
    min_bytes_ = std::min(min_bytes_, max_bytes_ / 10);
  }

  std::string draw() {
    svg_ = std::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
        R"(font-family="sans-serif" font-size="13" fill="#222">)"
        "\n"
        R"(<rect width="{0}" height="{1}" fill="white"/>)"
        "\n",
        image_width, image_height);
    draw_headings();
    draw_cells();
    draw_axis_labels();
    if (!cells_.empty()) draw_legend();
    return svg_ + "</svg>\n";
  }

 private:
  void draw_text(double x, double y, std::string_view anchor, std::string_view text,
                 std::string_view attributes = {}) {
    svg_ += std::format(R"(<text x="{:.1f}" y="{:.1f}" dy="0.35em" text-anchor="{}" {}>{}</text>)"
                        "\n",
                        x, y, anchor, attributes, escape_xml(text));
  }

  [[nodiscard]] double get_offset(int64_t cell_index) const {
    return static_cast<double>(cell_index) * cell_size_;
  }

  /// As in "3" or "80-159".
  [[nodiscard]] std::string format_block(int64_t cell_index) const {
    const int64_t first = cell_index * block_size_;
    const int64_t last = std::min(first + block_size_, index_count_) - 1;
    return first == last ? std::to_string(first) : std::format("{}-{}", first, last);
  }

  void draw_headings() {
    const std::string job_name = job_.id.empty() ? "" : " in job " + shorten_label(job_.id);
    draw_text(20, 28, "start", "Bytes sent from rank to rank" + job_name,
              R"(font-size="18" font-weight="bold")");
    std::string note = cells_.empty() ? "No traffic was recorded." : "A white cell has no traffic.";
    if (block_size_ > 1) note += std::format(" A cell sums {0} by {0} ranks.", block_size_);
    draw_text(20, 54, "start", note);
    draw_text(matrix_left + matrix_size / 2, matrix_top - 38, "middle", "Receiver",
              R"(font-weight="bold")");
    draw_text(matrix_left - 10, matrix_top - 14, "end", "Sender", R"(font-weight="bold")");
    if (job_.missing_ranks.empty()) return;
    draw_text(matrix_left, image_height - 25, "start",
              "Ranks with incomplete or no statistics: " + format_ranges(job_.missing_ranks),
              missing_rank_style);
  }

  void draw_cells() {
    const bool shows_values = side_ <= max_cells_with_values;
    const double gap = side_ <= 32 ? 1 : 0;
    svg_ += "<g shape-rendering=\"crispEdges\">\n";
    for (const auto& [position, total] : cells_) {
      const auto [row, column] = position;
      const auto bytes = static_cast<double>(total.value);
      const double level = std::log(bytes / min_bytes_) / std::log(max_bytes_ / min_bytes_);
      const double x = matrix_left + get_offset(column);
      const double y = matrix_top + get_offset(row);
      svg_ += std::format(
          R"(<rect x="{0:.2f}" y="{1:.2f}" width="{2:.2f}" height="{2:.2f}" fill="{3}">)"
          "<title>{4} to {5}: {6} bytes</title></rect>\n",
          x + gap, y + gap, cell_size_ - 2 * gap, format_color(level), format_block(row),
          format_block(column), total.value);
      if (!shows_values) continue;
      draw_text(x + cell_size_ / 2, y + cell_size_ / 2, "middle", format_bytes(bytes),
                level > 0.55 ? R"(fill="white")" : "");
    }
    svg_ += std::format(
        R"(<rect x="{0}" y="{1}" width="{2}" height="{2}" fill="none" stroke="#888"/></g>)"
        "\n",
        matrix_left, matrix_top, matrix_size);
  }

  void draw_axis_labels() {
    // Numbers of four digits need twice the width.
    const int64_t label_count = index_count_ > 1000 ? max_labels_per_side / 2 : max_labels_per_side;
    const int64_t step = (side_ + label_count - 1) / label_count;
    for (int64_t i = 0; i < side_; i += step) {
      const int64_t index = i * block_size_;
      const double center = get_offset(i) + cell_size_ / 2;
      const std::string_view style =
          std::ranges::binary_search(job_.missing_ranks, index) ? missing_rank_style : "";
      std::string row_label = std::to_string(index);
      draw_text(matrix_left + center, matrix_top - 14, "middle", row_label, style);
      if (const auto found = processes_.find(index); found != processes_.end()) {
        const JobProcess& process = *found->second;
        row_label = std::format(
            "{} · {}", shorten_label(process.rank ? process.host : process.get_short_name()),
            index);
      }
      draw_text(matrix_left - 10, matrix_top + center, "end", row_label, style);
    }
  }

  void draw_legend() {
    svg_ += std::format(R"(<linearGradient id="scale" x2="0" y2="1"><stop stop-color="{}"/>)"
                        R"(<stop offset="1" stop-color="{}"/></linearGradient>)"
                        "\n"
                        R"svg(<rect x="{}" y="{}" width="18" height="{}" fill="url(#scale)"/>)svg"
                        "\n",
                        format_color(1), format_color(0), legend_left, matrix_top, legend_height);
    draw_text(legend_left, matrix_top - 14, "start", "Bytes, log scale");
    constexpr int interval_count = 4;
    for (int i = 0; i <= interval_count; ++i) {
      const double fraction = static_cast<double>(i) / interval_count;
      draw_text(legend_left + 26, matrix_top + 6 + fraction * (legend_height - 12), "start",
                format_bytes(max_bytes_ * std::pow(min_bytes_ / max_bytes_, fraction)));
    }
  }

  const JobModel& job_;
  std::map<int64_t, const JobProcess*> processes_;  ///< By index on the axes.
  int64_t index_count_ = 0;
  int64_t block_size_ = 1;  ///< Indices per cell, in each direction.
  int64_t side_ = 1;        ///< Cells per side.
  double cell_size_ = 0;
  std::map<std::pair<int64_t, int64_t>, Total> cells_;  ///< By row and column.
  double min_bytes_ = INFINITY;
  double max_bytes_ = 0;
  std::string svg_;
};

}  // namespace

std::string draw_traffic_matrix(const JobModel& job) { return TrafficPlot{job}.draw(); }

}  // namespace dapple::info
