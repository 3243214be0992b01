#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/text.h"

namespace shardwright::support {

// A cursor into a document of nlohmann/json. It knows its file and key, so that every complaint names both.
// Keys match in any letter case, and a number or flag may be written in quotes. nlohmann's full header stays
// behind this one, because it costs seconds in each file that includes it.
class Json {
 public:
  using Member = std::pair<std::string_view, Json>;

  Json();
  Json(bool value);
  // A whole number is written without a point.
  Json(double value);
  Json(std::integral auto value) : Json(static_cast<double>(value)) {}
  Json(std::string_view value);
  Json(const std::string& value) : Json(std::string_view(value)) {}
  Json(const char* value) : Json(std::string_view(value)) {}
  static Json object(std::initializer_list<Member> members = {});
  static Json list();
  template <typename Items, typename Make = std::identity>
  static Json list(const Items& items, Make make = {}) {
    Json all = list();
    for (const auto& item : items) all.push(std::invoke(make, item));
    return all;
  }

  static Json parse(std::string_view text, const std::string& file);
  // The file must hold one object.
  static Json read(const std::string& path);
  std::string dump() const;

  // These leave copies of this cursor as they were, and end the life of references to its members and items.
  Json& set(std::string_view key, const Json& value);
  Json& push(const Json& value);

  bool isNull() const;
  bool isText() const;
  bool isList() const;
  bool isObject() const;
  const std::string& key() const { return key_; }
  std::string file() const { return file_ ? *file_ : "JSON"; }

  // A member that is present, even if null.
  const Json& at(std::string_view key) const;
  // Likewise, or nullptr.
  const Json* member(std::string_view key) const;
  // A member that is present and not null, or nullptr.
  const Json* find(std::string_view key) const;
  const Json* findAny(std::initializer_list<std::string_view> keys) const;
  const std::vector<Json>& members() const;
  const std::vector<Json>& items(size_t most = SIZE_MAX) const;

  // Fails for a member that is not among `keys` but is a slip of the pen from one that is absent, since that
  // key's default would otherwise apply in silence. Other unknown members are the writer's own business.
  void refuseMisspelt(std::initializer_list<std::string_view> keys) const;

  double number() const;
  double positive() const;
  double nonNegative() const;
  int64_t integer(int64_t least, int64_t most) const;
  int count(int most, int least = 1) const { return static_cast<int>(integer(least, most)); }
  int countOr(std::string_view key, int most, int otherwise) const;
  bool flag() const;
  bool flagOr(std::string_view key, bool otherwise) const;
  const std::string& text() const;
  // The position of the text among `words`.
  template <typename Enum = int>
  Enum word(std::span<const std::string_view> words) const {
    return static_cast<Enum>(chooseWord(text(), words, where()));
  }
  template <typename Enum = int>
  Enum wordOrFirst(std::string_view key, std::span<const std::string_view> words) const {
    const Json* found = find(key);
    return found != nullptr ? found->word<Enum>(words) : Enum{};
  }

  // "FILE: key 'a.b'", to start a message with.
  std::string where() const;
  [[noreturn]] void reject(std::string_view expected) const;

 private:
  using Value = nlohmann::ordered_json;

  explicit Json(std::shared_ptr<Value> value) : value_(std::move(value)) {}
  const std::vector<Json>& children() const;
  Value& unshared();

  std::shared_ptr<Value> value_;  // keeps the whole document alive
  std::shared_ptr<const std::string> file_;
  std::string key_;
  std::string path_;
  mutable std::shared_ptr<const std::vector<Json>> children_;  // made when first asked for
};

}  // namespace shardwright::support
