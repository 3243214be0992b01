#include "support/json.h"

#include <strings.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "support/files.h"

namespace shardwright::support {
namespace {

using nlohmann::ordered_json;

constexpr int kMostValues = 1'000'000;
constexpr size_t kDeepest = 64;
constexpr size_t kLongestPath = 200;

std::string childPath(const std::string& path, std::string_view key) {
  return cat(path, path.empty() ? "" : ".", key).substr(0, kLongestPath);
}

std::string itemPath(const std::string& path, size_t index) { return cat(path, "[", index, "]"); }

// Whether at most `edits` insertions, deletions and replacements turn one word into the other.
bool withinEdits(std::string_view a, std::string_view b, int edits) {
  const auto same = std::ranges::mismatch(a, b).in1 - a.begin();
  a.remove_prefix(same);
  b.remove_prefix(same);
  if (a.empty() || b.empty()) return std::ssize(a) + std::ssize(b) <= edits;
  return edits > 0 && (withinEdits(a.substr(1), b, edits - 1) || withinEdits(a, b.substr(1), edits - 1) ||
                       withinEdits(a.substr(1), b.substr(1), edits - 1));
}

// Python writes these words for numbers that JSON lacks. In quotes, they trouble only a key that is read.
std::string quoteNonFinite(std::string_view text) {
  std::string result;
  bool inText = false;
  for (size_t i = 0; i < text.size();) {
    size_t length = inText && text[i] == '\\' ? 2 : 1;
    inText = inText != (text[i] == '"');
    std::string_view quote;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (inText || text[i] != word[0] || !text.substr(i).starts_with(word)) continue;
      length = word.size();
      quote = "\"";
    }
    result.append(quote).append(text.substr(i, length)).append(quote);
    i += length;
  }
  return result;
}

// Receives nlohmann's SAX events, whose names it must keep. Its own parser would keep the last of two equal
// keys in silence, and takes quadratic time on a large object.
class CheckedParser {
 public:
  CheckedParser(ordered_json& root, const std::string& file) : root_(root), file_(file) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool string(const std::string& value) { return add(value); }
  bool binary(const ordered_json::binary_t&) { return false; }
  bool start_object(size_t) { return add(ordered_json::object()); }
  bool start_array(size_t) { return add(ordered_json::array()); }
  bool end_array() { return end_object(); }
  bool end_object() {
    open_.pop_back();
    return true;
  }
  bool key(const std::string& name) {
    key_ = trim(name);
    if (!open_.back().keys.insert(key_).second)
      fail(file_, ": key ", inQuotes(childPath(open_.back().path, key_)), " appears twice. Keep one.");
    return true;
  }
  bool parse_error(size_t, const std::string&, const ordered_json::exception& error) {
    const std::string_view message = error.what();
    const std::string near = key_.empty() ? "" : cat(" after key ", inQuotes(key_));
    fail(file_, ": broken JSON", near, ": ", printable(message.substr(message.find(']') + 2, 240)));
  }

 private:
  struct Open {
    ordered_json* value;
    std::string path;
    std::unordered_set<std::string> keys;
  };

  bool add(ordered_json value) {
    if (++values_ > kMostValues) fail(file_, " holds over ", kMostValues, " values. Is it the right file?");
    Open place{&root_};
    if (!open_.empty()) {
      ordered_json& parent = *open_.back().value;
      const std::string& path = open_.back().path;
      place.path = parent.is_array() ? itemPath(path, parent.size()) : childPath(path, key_);
      place.value = parent.is_array()
                        ? &parent.emplace_back()
                        : &parent.get_ref<ordered_json::object_t&>().emplace_back(key_, nullptr).second;
    }
    *place.value = std::move(value);
    if (place.value->is_structured()) open_.push_back(std::move(place));
    if (open_.size() > kDeepest)
      fail(file_, " nests deeper than ", kDeepest, " levels. Is it the right file?");
    return true;
  }

  ordered_json& root_;
  const std::string& file_;
  std::vector<Open> open_;
  std::string key_;
  int values_ = 0;
};

}  // namespace

Json::Json() : Json(std::make_shared<Value>()) {}
Json::Json(bool value) : Json(std::make_shared<Value>(value)) {}
Json::Json(std::string_view value) : Json(std::make_shared<Value>(value)) {}
Json::Json(double value) : Json(std::make_shared<Value>(value)) {
  if (value == std::floor(value) && std::abs(value) < 0x1p53) *value_ = static_cast<int64_t>(value);
}

Json Json::object(std::initializer_list<Member> members) {
  Json result(std::make_shared<Value>(Value::object()));
  for (const auto& [key, value] : members) result.set(key, value);
  return result;
}

Json Json::list() { return Json(std::make_shared<Value>(Value::array())); }

Json Json::parse(std::string_view text, const std::string& file) {
  if (trim(text).empty()) fail(file, " is empty; expected JSON.");
  Json root;
  root.file_ = std::make_shared<const std::string>(file);
  CheckedParser parser(*root.value_, file);
  const std::string quoted = quoteNonFinite(text);
  Value::sax_parse(std::string_view(quoted), &parser, Value::input_format_t::json, /*strict=*/true,
                   /*ignore_comments=*/true);
  return root;
}

Json Json::read(const std::string& path) {
  Json root = parse(readText(path), path);
  root.members();
  return root;
}

std::string Json::dump() const {
  const int indent = value_->size() > 1 ? 2 : -1;
  return value_->dump(indent, ' ', false, Value::error_handler_t::replace) + "\n";
}

Json::Value& Json::unshared() {
  children_.reset();
  if (value_.use_count() > 1) value_ = std::make_shared<Value>(*value_);
  return *value_;
}

// `value` may be one of this cursor's children, so it is copied before they go.
Json& Json::set(std::string_view key, const Json& value) {
  Value copy = *value.value_;
  unshared()[std::string(key)] = std::move(copy);
  return *this;
}

Json& Json::push(const Json& value) {
  Value copy = *value.value_;
  unshared().push_back(std::move(copy));
  return *this;
}

bool Json::isNull() const { return value_->is_null(); }
bool Json::isText() const { return value_->is_string(); }
bool Json::isList() const { return value_->is_array(); }
bool Json::isObject() const { return value_->is_object(); }

const std::vector<Json>& Json::children() const {
  if (children_) return *children_;
  std::vector<Json> all;
  all.reserve(value_->size());
  for (auto entry = value_->begin(); entry != value_->end(); ++entry) {
    Json child(std::shared_ptr<Value>(value_, &*entry));
    child.file_ = file_;
    if (isObject()) child.key_ = entry.key();
    child.path_ = isObject() ? childPath(path_, child.key_) : itemPath(path_, all.size());
    all.push_back(std::move(child));
  }
  children_ = std::make_shared<const std::vector<Json>>(std::move(all));
  return *children_;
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
  return children();
}

const std::vector<Json>& Json::items(size_t most) const {
  if (!isList()) reject("a list, in [ ]");
  if (value_->size() > most) reject(cat("at most ", most, " entries"));
  return children();
}

void Json::refuseMisspelt(std::initializer_list<std::string_view> keys) const {
  for (const Json& child : members()) {
    if (std::ranges::find(keys, lower(child.key_)) != keys.end()) continue;
    const std::string written = spelling(child.key_);
    for (int edits = 0; edits <= (written.size() < 6 ? 1 : 2); ++edits) {
      for (const std::string_view key : keys) {
        if (withinEdits(written, spelling(key), edits) && member(key) == nullptr)
          fail(child.where(), " is unknown. Write ", inQuotes(key), ", or remove it.");
      }
    }
  }
}

double Json::number() const {
  if (value_->is_number()) return value_->get<double>();
  const std::optional<double> value = isText() ? parseNumber(text()) : std::nullopt;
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

int Json::countOr(std::string_view key, int most, int otherwise) const {
  const Json* found = find(key);
  return found == nullptr ? otherwise : found->count(most);
}

bool Json::flag() const {
  if (value_->is_boolean()) return value_->get<bool>();
  const std::string word = value_->is_number() ? cat(number()) : isText() ? lower(trim(text())) : "";
  if (word != "1" && word != "true" && word != "0" && word != "false") reject("true or false");
  return word == "1" || word == "true";
}

bool Json::flagOr(std::string_view key, bool otherwise) const {
  const Json* found = find(key);
  return found == nullptr ? otherwise : found->flag();
}

const std::string& Json::text() const {
  if (!isText()) reject("text, in quotes");
  return value_->get_ref<const std::string&>();
}

std::string Json::where() const { return path_.empty() ? file() : cat(file(), ": key ", inQuotes(path_)); }

void Json::reject(std::string_view expected) const {
  const std::string shown = isObject() ? "an object"
                            : isList() ? "a list"
                            : isText() ? inQuotes(text())
                                       : value_->dump();
  fail(where(), " is ", shown, "; expected ", expected, ".");
}

}  // namespace shardwright::support
