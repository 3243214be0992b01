// What the ranks compare when a model is called: arguments, generators, and what was done to its parameters.
#pragma once

#include "plugin/tensor/value.h"

namespace shardwright {

/// An operator has written to this parameter. It is `fed` if the values were a plain tensor's.
void noteEdit(Record& parameter, const Mesh& mesh, bool fed);

}  // namespace shardwright
