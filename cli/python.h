// Hands work to Python: $SHARDWRIGHT_PYTHON, or else the one beside this program, or else the first on PATH.
// No shell is involved.
#pragma once

#include <cstdio>
#include <functional>
#include <string>
#include <vector>

namespace shardwright::cli {

// Replaces this process by `python -m MODULE ARGUMENTS`.
[[noreturn]] void becomePython(const std::string& module, const std::vector<std::string>& arguments);

// Runs `python -m MODULE` on what is left of standard input, and passes its output to `read`. Returns false
// if it failed, in which case it has said why, and the complaints of `read` are dropped.
bool readFromPython(const std::string& module, const std::vector<std::string>& arguments,
                    const std::function<void(std::FILE*)>& read);

}  // namespace shardwright::cli
