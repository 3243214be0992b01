#include "support/json.h"

#include <strings.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "support/error.h"
#include "support/files.h"
#include "support/text.h"

namespace shardwright::planner {
namespace {

constexpr int kMostValues = 1'000'000;
constexpr size_t kLongestPath = 200;

std::string literal(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string childPath(const std::string& path, std::string_view key) {
  return cat(path, path.empty() ? "" : ".", key).substr(0, kLongestPath);
}

}  // namespace

// Receives nlohmann's SAX events, whose names it must keep.
class Json::Builder {
 public:
  explicit Builder(const std::string& file) : file_(std::make_shared<const std::string>(file)) {}
  Json take() { return std::move(root_); }

  bool null() { return add(Json()); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string&) {
    Json number(value);
    number.hadPoint_ = true;
    return add(std::move(number));
  }
  bool string(const std::string& value) { return add(value); }
  bool binary(const nlohmann::json::binary_t&) { return false; }
  bool start_object(size_t) { return add(Json::object()); }
  bool start_array(size_t) { return add(Json::list()); }
  bool end_array() { return end_object(); }
  bool end_object() {
    open_.pop_back();
    return true;
  }
  bool key(const std::string& name) {
    key_ = trim(name);
    if (!open_.back().keys.insert(key_).second) {
      fail(*file_, ": key ", inQuotes(childPath(open_.back().value->path_, key_)),
           " appears twice. Keep one.");
    }
    return true;
  }
  bool parse_error(size_t, const std::string&, const nlohmann::json::exception& error) {
    const std::string_view message = error.what();
    const std::string near = key_.empty() ? "" : cat(" after key ", inQuotes(key_));
    fail(*file_, ": broken JSON", near, ": ", printable(message.substr(message.find(']') + 2, 240)));
  }

 private:
  struct Open {
    Json* value;
    std::unordered_set<std::string> keys;
  };

  bool add(Json value) {
    if (++values_ > kMostValues) fail(*file_, " holds over ", kMostValues, " values. Is it the right file?");
    value.file_ = file_;
    Json* placed = &root_;
    if (!open_.empty()) {
      Json& parent = *open_.back().value;
      if (parent.isObject()) value.key_ = key_;
      value.path_ = parent.isObject() ? childPath(parent.path_, key_)
                                      : cat(parent.path_, "[", parent.children_.size(), "]");
      placed = &parent.children_.emplace_back();
    }
    *placed = std::move(value);
    if (placed->isObject() || placed->isList()) open_.push_back({placed, {}});
    if (open_.size() > kDeepest)
      fail(*file_, " nests deeper than ", kDeepest, " levels. Is it the right file?");
    return true;
  }

  std::shared_ptr<const std::string> file_;
  Json root_;
  std::vector<Open> open_;
  std::string key_;
  int values_ = 0;
};

Json Json::object(std::initializer_list<Member> members) {
  Json result;
  result.kind_ = Kind::kObject;
  for (const auto& [key, value] : members) result.set(key, value);
  return result;
}

Json Json::list() {
  Json result;
  result.kind_ = Kind::kList;
  return result;
}

Json Json::parse(std::string_view text, const std::string& file) {
  if (trim(text).empty()) fail(file, " is empty; expected JSON.");
  Builder builder(file);
  nlohmann::json::sax_parse(text, &builder, nlohmann::json::input_format_t::json, /*strict=*/true,
                            /*ignore_comments=*/true);
  return builder.take();
}

Json Json::read(const std::string& path) {
  Json root = parse(readText(path), path);
  root.members();
  return root;
}

Json& Json::set(std::string_view key, Json value) {
  value.key_ = key;
  const auto old = std::ranges::find(children_, key, &Json::key_);
  if (old == children_.end()) return push(std::move(value));
  *old = std::move(value);
  return *this;
}

Json& Json::push(Json value) {
  children_.push_back(std::move(value));
  return *this;
}

std::string Json::dump() const {
  std::string out;
  write(out, 0);
  return out + "\n";
}

// A list or object of plain values takes one line, so that files read as tables.
void Json::write(std::string& out, int indent) const {
  if (!isList() && !isObject()) {
    const bool whole = !hadPoint_ && number_ == std::floor(number_) && std::abs(number_) < 0x1p53;
    if (kind_ == Kind::kNumber) out += whole ? cat(static_cast<int64_t>(number_)) : literal(number_);
    if (kind_ == Kind::kFlag) out += literal(number_ != 0);
    if (isText()) out += literal(text_);
    if (isNull()) out += "null";
    return;
  }
  const bool nested =
      std::ranges::any_of(children_, [](const Json& c) { return c.isList() || c.isObject(); });
  const bool oneLine = !nested && (isList() || children_.size() <= (indent == 0 ? 1 : 10));
  const std::string margin = "\n" + std::string(indent, ' ');
  out += isList() ? '[' : '{';
  for (const Json& child : children_) {
    if (&child != children_.data()) out += oneLine ? ", " : ",";
    if (!oneLine) out += margin + "  ";
    if (isObject()) out += literal(child.key_) + ": ";
    child.write(out, indent + 2);
  }
  if (!oneLine) out += margin;
  out += isList() ? ']' : '}';
}

const Json* Json::member(std::string_view key) const {
  const Json* found = nullptr;
  for (const Json& child : members()) {
    if (child.key_.size() != key.size() || strncasecmp(child.key_.data(), key.data(), key.size()) != 0)
      continue;
    if (found != nullptr) fail(child.where(), " appears twice, in different letter case. Keep one.");
    found = &child;
  }
  return found;
}

const Json& Json::at(std::string_view key) const {
  const Json* found = member(key);
  if (found == nullptr) fail(file(), ": key ", inQuotes(childPath(path_, key)), " is missing. Add it.");
  return *found;
}

const Json* Json::find(std::string_view key) const {
  const Json* found = member(key);
  return found == nullptr || found->isNull() ? nullptr : found;
}

const Json* Json::findAny(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) {
    if (const Json* found = find(key)) return found;
  }
  return nullptr;
}

const std::vector<Json>& Json::members() const {
  if (!isObject()) reject("an object, in { }");
  return children_;
}

const std::vector<Json>& Json::items() const {
  if (!isList()) reject("a list, in [ ]");
  return children_;
}

double Json::number() const {
  if (kind_ == Kind::kNumber) return number_;
  const std::optional<double> value = parseNumber(text_);
  if (!value) reject("a number");
  return *value;
}

// The limits keep products of a few such figures finite.
double Json::positive() const {
  const double value = number();
  if (value <= 0) reject("a positive number");
  if (value < 1e-30 || value > 1e30) reject("a number from 1e-30 to 1e30");
  return value;
}

double Json::nonNegative() const {
  const double value = number();
  if (value < 0 || value > 1e30) reject("a number from 0 to 1e30");
  return value;
}

int64_t Json::integer(int64_t least, int64_t most) const {
  const double value = number();
  if (value != std::floor(value) || value < static_cast<double>(least) || value > static_cast<double>(most)) {
    reject(cat("a whole number from ", least, " to ", most));
  }
  return static_cast<int64_t>(value);
}

bool Json::flag() const {
  const std::string word = kind_ == Kind::kFlag || kind_ == Kind::kNumber ? cat(number_) : lower(trim(text_));
  if (word != "1" && word != "true" && word != "0" && word != "false") reject("true or false");
  return word == "1" || word == "true";
}

bool Json::flagOr(std::string_view key, bool otherwise) const {
  const Json* found = find(key);
  return found == nullptr ? otherwise : found->flag();
}

const std::string& Json::text() const {
  if (!isText()) reject("text, in quotes");
  return text_;
}

int Json::word(std::span<const std::string_view> words) const { return chooseWord(text(), words, where()); }

void Json::requireFormat(std::string_view format, int newest) const {
  if (spelling(at("format").text()) != spelling(format)) at("format").reject(inQuotes(format));
  const int version = at("version").count(1U << 30U);
  if (version > newest) {
    fail(at("version").where(), " is ", version, ", but this release reads up to ", newest,
         ". Upgrade shardwright.");
  }
}

std::string Json::where() const { return path_.empty() ? file() : cat(file(), ": key ", inQuotes(path_)); }

void Json::reject(std::string_view expected) const {
  std::string shown = isObject() ? "an object" : isList() ? "a list" : isText() ? inQuotes(text_) : "";
  if (shown.empty()) write(shown, 0);
  fail(where(), " is ", shown, "; expected ", expected, ".");
}

}  // namespace shardwright::planner
