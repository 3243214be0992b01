#pragma once

// The other programs that the command starts. No shell is involved.

#include <optional>
#include <string>
#include <vector>

#include "support/json.h"

namespace shardwright::cli {

struct PythonReply {
  int status = 0;
  std::optional<planner::Json> json;  // absent on failure, and on every rank but the first
};

// Runs `python -m MODULE REQUEST REPLY`, where the last two are file descriptors. Python is
// $SHARDWRIGHT_PYTHON, or else the one beside this program, or else the first on PATH.
PythonReply askPython(const std::string& module, const planner::Json& request);

// Replaces this process by torchrun, which runs this program with `arguments` on `ranks` ranks over loopback.
[[noreturn]] void becomeTorchrun(int ranks, const std::vector<std::string>& arguments);

[[noreturn]] void becomePython(const std::string& module, const std::vector<std::string>& arguments);

[[noreturn]] void becomeReplay(const std::vector<std::string>& arguments);

}  // namespace shardwright::cli
