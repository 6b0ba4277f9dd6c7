// Loads kernels, once for each context, and launches them.
#pragma once

#include <cstdint>
#include <string_view>

#include "driver.h"

namespace jax_rnn::cuda {

#include "kernel/arguments.h"

struct Kernel {
  std::string_view key;    // It stands for all the rest.
  std::string_view image;  // A cubin, whose function is `loop`.
  int team, shared_bytes;
  Link link;
};

struct Loaded {
  Function function;
  int teams_at_once;  // The most that the device can run. It may be none.
};

// For the current context. XLA's own state for handlers has changed its binary interface, so the
// table is the process's, and a kernel stays loaded.
Loaded Load(const Kernel& kernel);

// Starts up to so many teams, which share out the tiles. Mail must have been zeroed.
void Launch(const Kernel& kernel, int64_t teams, Arguments arguments, Stream stream);

}  // namespace jax_rnn::cuda
