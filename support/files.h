#pragma once

#include <cstdio>
#include <memory>
#include <string>
#include <string_view>

#include "support/error.h"

namespace shardwright::support {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

// The rest of the file as UTF-8 without a byte-order mark, which is also what tells UTF-16. `name` is for
// messages, and `mostBytes` bounds the file.
std::string readText(std::FILE* file, const std::string& name, size_t mostBytes);
// Likewise, for a file of at most 16 MiB.
std::string readText(const std::string& path);

// A reader sees the old file or the new one, never a part. On failure the old file stays.
void writeAtomically(const std::string& path, std::string_view text);

// Fails now if writeAtomically would, or if it would replace `input`, so that no long run is lost at its end.
void requireWritable(const std::string& path, const std::string& input = "");

// `path` itself if absolute, otherwise relative to the folder that holds `file`.
std::string besideFile(const std::string& file, std::string path);

// A folder stands for the file `name` in it.
std::string fileOrInFolder(const std::string& path, std::string_view name);

}  // namespace shardwright::support
