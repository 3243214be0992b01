// What a saved rank's file and a package have in common.
#pragma once

#include "passes/runtime/saved.h"

namespace shardwright::passes {

/// The type of an argument that the graph does not use, which anything fits.
inline const Type kUnusedArgument = Type::dense(at::kBool, {0});

std::string crcText(std::string_view bytes);
std::string checksumOf(const SavedRank::State& state);
/// Removes the part, and the character that ends it, from `all`.
std::string takeUpTo(char end, std::string& all);
/// Refuses unless this job has that mesh, and this rank has that place in it.
const Mesh& meshToRunOn(const std::string& name, const Shape& coordinates);

}  // namespace shardwright::passes
