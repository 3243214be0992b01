#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardwright::planner {

// A JSON value that knows its file and key, so that every complaint about it names both. nlohmann/json
// parses; it stays behind this header because it costs seconds in each file that includes it.
// Keys match in any letter case, and a number or flag may be written in quotes.
class Json {
 public:
  using Member = std::pair<std::string_view, Json>;
  static constexpr int kDeepest = 64;

  Json() = default;
  Json(bool value) : kind_(Kind::kFlag), number_(value ? 1 : 0) {}
  Json(double value) : kind_(Kind::kNumber), number_(value) {}
  Json(std::integral auto value) : Json(static_cast<double>(value)) {}
  Json(std::string_view value) : kind_(Kind::kText), text_(value) {}
  Json(const std::string& value) : Json(std::string_view(value)) {}
  Json(const char* value) : Json(std::string_view(value)) {}
  static Json object(std::initializer_list<Member> members = {});
  static Json list();

  static Json parse(std::string_view text, const std::string& file);
  // The file must hold one object.
  static Json read(const std::string& path);
  std::string dump() const;

  Json& set(std::string_view key, Json value);
  Json& push(Json value);

  bool isNull() const { return kind_ == Kind::kNull; }
  bool isText() const { return kind_ == Kind::kText; }
  bool isList() const { return kind_ == Kind::kList; }
  bool isObject() const { return kind_ == Kind::kObject; }
  const std::string& key() const { return key_; }
  std::string file() const { return file_ ? *file_ : "JSON"; }

  // A member that is present, even if null.
  const Json& at(std::string_view key) const;
  // A member that is present and not null, or nullptr.
  const Json* find(std::string_view key) const;
  const Json* findAny(std::initializer_list<std::string_view> keys) const;
  const std::vector<Json>& members() const;
  const std::vector<Json>& items() const;

  double number() const;
  double positive() const;
  double nonNegative() const;
  int64_t integer(int64_t least, int64_t most) const;
  int count(int most) const { return static_cast<int>(integer(1, most)); }
  bool flag() const;
  bool flagOr(std::string_view key, bool otherwise) const;
  const std::string& text() const;
  int word(std::span<const std::string_view> words) const;

  // Checks the "format" and "version" members. Every version from 1 to `newest` opens.
  void requireFormat(std::string_view format, int newest) const;
  // "FILE: key 'a.b'", to start a message with.
  std::string where() const;
  [[noreturn]] void reject(std::string_view expected) const;

 private:
  enum class Kind { kNull, kFlag, kNumber, kText, kList, kObject };
  class Builder;

  const Json* member(std::string_view key) const;
  void write(std::string& out, int indent) const;

  Kind kind_ = Kind::kNull;
  bool hadPoint_ = false;  // 1.0 is written back as it was read, since Python tells it from 1
  double number_ = 0;
  std::string text_;
  std::vector<Json> children_;
  std::string key_;
  std::string path_;
  std::shared_ptr<const std::string> file_;
};

}  // namespace shardwright::planner
