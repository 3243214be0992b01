#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright::cli {

struct OptionSpec {
  const char* name;
  const char* value;  // its name in the help; empty for a switch
  const char* help;
};

struct CommandSpec {
  std::string_view name;
  std::string_view operand;  // empty if the command takes none
  std::string_view about;
  std::vector<OptionSpec> options;
};

// A command's arguments. Reading an option marks it as used, so that one which had no effect is refused
// rather than ignored.
class Options {
 public:
  // Prints the help and exits if it is asked for.
  Options(const CommandSpec& spec, std::vector<std::string> arguments);

  const std::string& operand() const { return operand_; }
  bool flag(const std::string& name) { return text(name).has_value(); }
  std::optional<std::string> text(const std::string& name);
  std::optional<int> count(const std::string& name, int most, int least = 1);
  std::optional<int64_t> bytes(const std::string& name);
  std::optional<int> word(const std::string& name, std::span<const std::string_view> words);
  void requireAllUsed(std::string_view situation) const;

 private:
  std::string operand_;
  std::map<std::string, std::string> values_;
  std::set<std::string> used_;
};

int parseCount(std::string_view text, int most, std::string_view what, int least = 1);

}  // namespace shardwright::cli
