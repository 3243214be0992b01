#include "plugin/comm/check.h"

#include <torch/csrc/jit/frontend/tracer.h>

#include <cmath>

#include "plugin/comm/agree.h"
#include "plugin/comm/environment.h"
#include "plugin/layout/error.h"
#include "plugin/layout/picture.h"

namespace shardwright::check {

std::atomic<int> detail::reasons{0};

namespace {

constexpr double kDefaultTimeout = 60, kMaxTimeout = 1e7;
constexpr char kFieldEnd = '\x1f';
constexpr size_t kMaxListed = 8;

std::atomic<bool> onByEnvironment{false};
std::atomic<double> timeoutInForce{kDefaultTimeout};

double validTimeout(double seconds, std::string_view name) {
  if (std::isnan(seconds) || seconds <= 0 || seconds > kMaxTimeout)
    refuse(name, " must be a number of seconds above 0 and up to ", kMaxTimeout, ". Set it to 60, say.");
  return seconds;
}

Notes meet(const Axis& axis, const std::string& note, const std::string& step) {
  try {
    return swapNotes(axis, "check", note,
                     std::chrono::milliseconds(static_cast<int64_t>(timeoutInForce * 1000) + 1));
  } catch (const Absence& absence) {
    C10_THROW_ERROR(Error, text("[shardwright] rank ", membersOf(axis)[axis.coordinate], " came to ", step,
                                sourceLine(), ", but ", absence.what(),
                                ": it took another path, or died. Run this on every rank, or raise "
                                "SHARDWRIGHT_CHECK_TIMEOUT if it is only slow."));
  }
}

std::string_view field(std::string_view note, size_t index) {
  for (; index > 0; --index) note.remove_prefix(std::min(note.find(kFieldEnd), note.size() - 1) + 1);
  return note.substr(0, note.find(kFieldEnd));
}

}  // namespace

std::string sourceLine() {
  std::string result;
  for (const torch::jit::StackEntry& frame : torch::jit::tracer::pythonCallstack()) {
    const auto& source = frame.range.source();
    const std::string file = source ? source->filename().value_or("") : "";
    const auto has = [&](const char* part) { return file.find(part) != std::string::npos; };
    const bool library = has("-packages/");
    if (file.empty() || file[0] == '<' || has("/torch/") || has("/shardwright/_") ||
        (library && !result.empty()))
      continue;
    result += text(result.empty() ? " at " : ", called from ", file, ":", source->starting_line_no());
    if (!library) break;
  }
  return result;
}

std::string byRanks(const Axis& axis, const Notes& texts) {
  const Shape members = membersOf(axis);
  std::string result;
  size_t listed = 0;
  for (int q = 0; q < axis.size; ++q) {
    if (std::ranges::find(texts, texts[q]) != texts.begin() + q) continue;
    if (++listed > kMaxListed) return result + "\n  and more";
    Shape ranks;
    for (int other = q; other < axis.size; ++other)
      if (texts[other] == texts[q]) ranks.push_back(members[other]);
    result += text("\n  ", ranksNamed(ranks), ": ", texts[q]);
  }
  return result;
}

void readEnvironment() {
  if (const std::string seconds = environmentWord("SHARDWRIGHT_CHECK_TIMEOUT"); !seconds.empty()) {
    char* end = nullptr;
    const double value = std::strtod(seconds.c_str(), &end);
    timeoutInForce = validTimeout(*end == '\0' ? value : 0, "SHARDWRIGHT_CHECK_TIMEOUT");
  }
  const bool on = environmentFlag("SHARDWRIGHT_CHECK");
  if (onByEnvironment.exchange(on) != on) detail::reasons += on ? 1 : -1;
}

double enter(std::optional<double> timeoutSeconds) {
  const double before =
      timeoutInForce.exchange(validTimeout(timeoutSeconds.value_or(timeoutInForce), "timeout"));
  ++detail::reasons;
  return before;
}

void leave(double timeoutSeconds) {
  timeoutInForce = validTimeout(timeoutSeconds, "timeout");
  --detail::reasons;
}

std::string compare(const Axis& axis, const std::string& step, const std::vector<Replica>& replicas,
                    const std::string& known) {
  if (axis.size == 1 || isVirtual(axis)) return known;
  std::string note = text(known, kFieldEnd, step, kFieldEnd);
  for (const Replica& replica : replicas) note += text(std::hex, replica.checksum, kFieldEnd);
  const Notes notes = meet(axis, note, step);
  for (const std::string& other : notes)
    if (!field(other, 0).empty()) return std::string(field(other, 0));
  if (std::ranges::count(notes, note) == axis.size) return "";

  size_t differing = 1;
  const auto agrees = [&](const std::string& other) {
    return field(other, differing) == field(note, differing);
  };
  while (differing <= replicas.size() && std::ranges::all_of(notes, agrees)) ++differing;
  const std::string own = differing == 1 ? step : text("values with the hash ", field(note, differing));
  const std::string lines = byRanks(axis, meet(axis, own + sourceLine(), step));
  if (differing == 1)
    return text(
        "[shardwright] the ranks along axis '", axis.name, "' took different paths:", lines,
        "\nEvery rank must run the same operators on split tensors, in the same order. Branch only on "
        "values that all ranks share.");
  return text("[shardwright] in ", step, ", ", replicas[differing - 2].name,
              " should be replicated along axis '", axis.name, "', but the ranks differ:", lines,
              "\nSeed every rank alike with torch.manual_seed. If each rank is meant to have its own data, "
              "join the pieces with sw.from_local or inputs=.");
}

}  // namespace shardwright::check
