#pragma once

// Tells the planners' files apart, so that a reader which is given another kind can say what it is for.

#include "planner/common/basics.h"

namespace shardwright::planner {

enum class FileKind {
  kLayerPlan,
  kModelPlan,
  kHardware,
  kModelProfile,
  // The rest are others' files or written by hand, and are known by their keys.
  kGalvatronPlan,
  kGalvatronProblem,
  kConfig,
  kRun,
  kUnknown,
};

FileKind kindOf(const Json& json);

// `wanted` is such as "a model". A file of unknown kind passes, since its reader can name the key at fault.
void refuseOtherKinds(const Json& json, std::initializer_list<FileKind> kinds, std::string_view wanted);

// For our own four kinds: the check of "format" and "version", and an object that starts with those two.
void requireFormat(const Json& json, FileKind kind);
Json startFile(FileKind kind, std::initializer_list<Json::Member> members);

}  // namespace shardwright::planner
