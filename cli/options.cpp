#include "cli/options.h"

#include <getopt.h>

#include <cstdio>
#include <cstdlib>

#include "support/error.h"
#include "support/text.h"

namespace shardwright::cli {
namespace {

using support::cat;
using support::fail;
using support::inQuotes;

constexpr int kFirstOption = 256;  // past every letter

[[noreturn]] void showHelp(const CommandSpec& spec) {
  std::puts(cat("usage: shardwright ", spec.name, spec.operand.empty() ? "" : " ", spec.operand,
                " [options]\n\n", spec.about, "\n")
                .c_str());
  for (const OptionSpec& option : spec.options) {
    const std::string_view name = option.name;
    std::printf("  %-28s %s\n", cat(name == "output" ? "-o, --" : "--", name, " ", option.value).c_str(),
                option.help);
  }
  std::exit(0);
}

}  // namespace

int parseCount(std::string_view text, int most, std::string_view what, int least) {
  const double value = support::parseNumber(text).value_or(-1);
  if (value < least || value > most || value != static_cast<int>(value)) {
    fail(what, " is ", inQuotes(text), "; give a whole number from ", least, " to ", most, ".");
  }
  return static_cast<int>(value);
}

Options::Options(const CommandSpec& spec, std::vector<std::string> arguments) {
  std::vector<option> table{{"help", no_argument, nullptr, 'h'}};
  for (int i = 0; i < std::ssize(spec.options); ++i) {
    const OptionSpec& o = spec.options[i];
    table.push_back({o.name, *o.value == '\0' ? no_argument : required_argument, nullptr, kFirstOption + i});
  }
  table.push_back({});
  arguments.insert(arguments.begin(), "shardwright");
  std::vector<char*> argv;
  argv.reserve(arguments.size());
  for (std::string& argument : arguments) argv.push_back(argument.data());

  const std::string seeHelp = cat(" See `shardwright ", spec.name, " --help`.");
  const auto take = [&](const char* operand) {
    if (spec.operand.empty() || !operand_.empty())
      fail("unexpected argument ", inQuotes(operand), ".", seeHelp);
    operand_ = operand;
  };
  const auto argc = static_cast<int>(argv.size());
  optind = 0;
  for (int code = 0; (code = getopt_long(argc, argv.data(), "-:ho:", table.data(), nullptr)) != -1;) {
    if (code == 'h') showHelp(spec);
    if (code == ':') fail(inQuotes(argv[optind - 1]), " needs a value.", seeHelp);
    if (code == '?') {
      const bool letter = optopt > 0 && optopt < kFirstOption;
      fail("unknown option ",
           inQuotes(letter ? std::string{'-', static_cast<char>(optopt)} : argv[optind - 1]), ".", seeHelp);
    }
    if (code == 1) {
      take(optarg);
    } else {
      values_[code == 'o' ? "output" : spec.options[code - kFirstOption].name] =
          optarg == nullptr ? "" : optarg;
    }
  }
  for (; optind < argc; ++optind) take(argv[optind]);
  if (!spec.operand.empty() && operand_.empty()) fail(spec.operand, " is missing.", seeHelp);
}

std::optional<std::string> Options::text(const std::string& name) {
  const auto found = values_.find(name);
  if (found == values_.end()) return std::nullopt;
  used_.insert(name);
  return found->second;
}

std::optional<int> Options::count(const std::string& name, int most, int least) {
  const auto value = text(name);
  return value ? std::optional(parseCount(*value, most, "--" + name, least)) : std::nullopt;
}

std::optional<int64_t> Options::bytes(const std::string& name) {
  const auto value = text(name);
  return value ? std::optional(support::parseBytes(*value, "--" + name)) : std::nullopt;
}

std::optional<int> Options::word(const std::string& name, std::span<const std::string_view> words) {
  const auto value = text(name);
  return value ? std::optional(support::chooseWord(*value, words, "--" + name)) : std::nullopt;
}

void Options::requireAllUsed(std::string_view situation) const {
  for (const auto& [name, value] : values_) {
    if (!used_.contains(name)) fail("--", name, " has no effect ", situation, ". Leave it out.");
  }
}

}  // namespace shardwright::cli
