// Reads the text format, one operation a line.
#include <cctype>
#include <charconv>
#include <unordered_map>

#include "allocator/replay/workload.h"
#include "allocator/text.h"

namespace shardwright::allocator {
namespace {

using Kind = Operation::Kind;
constexpr size_t kLongestLine = 4096;
constexpr uint64_t kVersion = 1;

// Splits bytes into lines at LF, CRLF or CR. A byte order mark selects UTF-8 or UTF-16.
class LineReader {
 public:
  explicit LineReader(std::istream& in) : in_(*in.rdbuf()) {
    const int first = in_.sgetc();
    const int length = first == 0xef ? 3 : first == 0xff || first == 0xfe ? 2 : 0;
    std::string mark;
    for (int i = 0; i < length; i++) mark += static_cast<char>(in_.sbumpc());
    if (length != 0 && mark != "\xef\xbb\xbf" && mark != "\xff\xfe" && mark != "\xfe\xff") {
      throw BadInput("this is neither a snapshot nor a text trace");
    }
    wide_ = length == 2;
    bigEndian_ = first == 0xfe;
  }

  // In lower case, without its comment.
  bool next(std::string& line) {
    line.clear();
    int c = character();
    if (c == '\n' && afterReturn_) c = character();
    if (c == kEnd) return false;
    bool comment = false;
    for (; c != kEnd && c != '\n' && c != '\r'; c = character()) {
      comment = comment || c == '#';
      if (!comment) line += static_cast<char>(std::tolower(c));
      if (line.size() > kLongestLine)
        throw BadInput("longer than " + std::to_string(kLongestLine) + " characters");
    }
    afterReturn_ = c == '\r';
    return true;
  }

 private:
  static constexpr int kEnd = std::istream::traits_type::eof();

  int character() {
    const int first = in_.sbumpc();
    if (!wide_ || first == kEnd) return first;
    const int second = in_.sbumpc();
    const auto [high, low] = bigEndian_ ? std::pair(first, second) : std::pair(second, first);
    return high == 0 && low != kEnd ? low : '?';
  }

  std::streambuf& in_;
  bool wide_ = false;
  bool bigEndian_ = false;
  bool afterReturn_ = false;
};

class TraceParser {
 public:
  void parse(std::string_view line) {
    rest_ = line;
    const std::string_view operation = word();
    if (operation == "alloc") {
      const uint64_t id = number("an id");
      const uint64_t bytes = number("a size in bytes");
      if (blocks_.contains(id))
        throw BadInput("block " + std::to_string(id) + " is already live; free it first");
      blocks_[id] = builder_.allocate(bytes, stream());
    } else if (operation == "free") {
      const auto block = known(blocks_, "block");
      builder_.free(block->second);
      blocks_.erase(block);
    } else if (operation == "record_stream") {
      const uint32_t slot = known(blocks_, "block")->second;
      builder_.add(Kind::RecordStream, slot, stream());
    } else if (operation == "mark") {
      const uint64_t id = number("an id");
      marks_[id] = builder_.mark(stream());
    } else if (operation == "wait") {
      const uint32_t waiter = stream();
      builder_.add(Kind::Wait, known(marks_, "mark")->second, waiter);
    } else if (operation == "done") {
      builder_.add(Kind::Done, known(marks_, "mark")->second);
    } else if (operation == "sync") {
      builder_.add(Kind::Synchronize);
    } else if (operation == "version") {
      if (number("a version") != kVersion)
        throw BadInput("this release reads only version 1; upgrade shardwright");
    } else if (!operation.empty() && operation != "step") {
      throw BadInput(
          "unknown operation " + quote(operation) +
          "; pass a snapshot, or a trace of alloc, free, record_stream, mark, wait, done, sync and step");
    }
    if (const std::string_view extra = word(); !extra.empty()) {
      throw BadInput("unexpected " + quote(extra) + "; write one operation a line");
    }
  }
  Workload take() { return builder_.take(); }

 private:
  using Ids = std::unordered_map<uint64_t, uint32_t>;

  std::string_view word() {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(" \t")));
    const std::string_view result = rest_.substr(0, rest_.find_first_of(" \t"));
    rest_.remove_prefix(result.size());
    return result;
  }
  uint64_t number(const std::string& meaning) {
    const std::string_view text = word();
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size()) {
      throw BadInput("expected " + meaning + " in plain digits, but found " + quote(text));
    }
    return value;
  }
  uint32_t stream() { return static_cast<uint32_t>(std::min<uint64_t>(number("a stream"), kMostStreams)); }
  Ids::iterator known(Ids& ids, const std::string& what) {
    const uint64_t id = number("an id");
    const auto found = ids.find(id);
    if (found == ids.end()) throw BadInput(what + " " + std::to_string(id) + " does not exist at this point");
    return found;
  }

  WorkloadBuilder builder_;
  Ids blocks_;
  Ids marks_;
  std::string_view rest_;
};

}  // namespace

Workload readTrace(std::istream& in) {
  LineReader reader(in);
  TraceParser parser;
  size_t number = 1;
  try {
    for (std::string line; reader.next(line); number++) parser.parse(line);
  } catch (const BadInput& error) {
    throw BadInput("line " + std::to_string(number) + ": " + error.what());
  }
  Workload workload = parser.take();
  if (workload.peakLiveBytes == 0)
    throw BadInput("the trace allocates nothing; add lines `alloc ID BYTES STREAM`");
  return workload;
}

}  // namespace shardwright::allocator
