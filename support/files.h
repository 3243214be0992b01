#pragma once

#include <string>
#include <string_view>

namespace shardwright::planner {

// The file as UTF-8 without a byte-order mark. UTF-16 is converted. At most 16 MiB.
std::string readText(const std::string& path);

// A reader sees the old file or the new one, never a part. On failure the old file stays.
void writeAtomically(const std::string& path, std::string_view text);

// Fails now if writeAtomically would, so that a long measurement is not lost at its end.
void requireWritable(const std::string& path);

// `path` itself if absolute, otherwise relative to the folder that holds `file`.
std::string besideFile(const std::string& file, const std::string& path);

bool sameFile(const std::string& a, const std::string& b);
bool isFolder(const std::string& path);
void makeFolder(const std::string& path);

}  // namespace shardwright::planner
