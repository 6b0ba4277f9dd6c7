#include "modules.h"

#include <algorithm>
#include <climits>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace jax_rnn::cuda {
namespace {

constexpr int kLargestPortableCluster = 8;

LaunchConfig Configure(const Kernel& kernel, unsigned teams, Stream stream,
                       LaunchAttribute* attribute) {
  const unsigned team = kernel.team, shared_bytes = kernel.shared_bytes;
  *attribute = kernel.link == kCluster ? LaunchAttribute{LaunchOption::kClusterSize, {team, 1, 1}}
                                       : LaunchAttribute{LaunchOption::kCooperative, {1}};
  return {{teams * team, 1, 1}, {kThreads, 1, 1}, shared_bytes, stream, attribute,
          kernel.link != kAlone};
}

int TeamsAtOnce(const Kernel& kernel, Function function) {
  int count = 0, device = 0, multiprocessors = 0;
  if (kernel.link == kCluster) {
    LaunchAttribute attribute;
    const LaunchConfig config = Configure(kernel, 1, nullptr, &attribute);
    JAX_RNN_CALL(cuOccupancyMaxActiveClusters, &count, function, &config);
    return count;
  }
  JAX_RNN_CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor, &count, function, kThreads,
               kernel.shared_bytes);
  JAX_RNN_CALL(cuCtxGetDevice, &device);
  JAX_RNN_CALL(cuDeviceGetAttribute, &multiprocessors, DeviceAttribute::kMultiprocessors, device);
  return count * multiprocessors / (kernel.link == kMail ? kernel.team : 1);
}

Loaded LoadNew(const Kernel& kernel) {
  Module module;
  JAX_RNN_CALL(cuModuleLoadData, &module, std::string(kernel.image).c_str());  // Now aligned.
  try {
    Function function;
    JAX_RNN_CALL(cuModuleGetFunction, &function, module, "loop");
    JAX_RNN_CALL(cuFuncSetAttribute, function, FunctionAttribute::kMostSharedBytes,
                 kernel.shared_bytes);
    if (kernel.link == kCluster && kernel.team > kLargestPortableCluster) {
      JAX_RNN_CALL(cuFuncSetAttribute, function, FunctionAttribute::kLargeClusters, 1);
    }
    return {function, TeamsAtOnce(kernel, function)};
  } catch (...) {
    Driver().cuModuleUnload(module);
    throw;
  }
}

}  // namespace

Loaded Load(const Kernel& kernel) {
  static std::mutex mutex;
  static auto& table = *new std::map<std::pair<Context, std::string>, Loaded>;
  Context context = nullptr;
  JAX_RNN_CALL(cuCtxGetCurrent, &context);
  const std::pair key(context, std::string(kernel.key));
  {
    std::lock_guard lock(mutex);
    if (auto found = table.find(key); found != table.end()) return found->second;
  }
  // Loading may wait for a device, which may wait for another's launch, so no lock is held.
  const Loaded loaded = LoadNew(kernel);
  std::lock_guard lock(mutex);
  return table.emplace(key, loaded).first->second;
}

void Launch(const Kernel& kernel, int64_t teams, Arguments arguments, Stream stream) {
  const Loaded loaded = Load(kernel);
  if (loaded.teams_at_once < 1) {
    throw std::runtime_error("the device has no room for a team of " + std::to_string(kernel.team) +
                             " blocks");
  }
  // Blocks that wait for mail must all be running.
  const int64_t most = kernel.link == kMail ? loaded.teams_at_once : INT_MAX / kernel.team;
  LaunchAttribute attribute;
  const LaunchConfig config = Configure(kernel, std::min(teams, most), stream, &attribute);
  void* parameters[] = {&arguments};
  JAX_RNN_CALL(cuLaunchKernelEx, &config, loaded.function, parameters, nullptr);
}

}  // namespace jax_rnn::cuda
