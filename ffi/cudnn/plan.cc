#include "plan.h"

#include <mutex>
#include <set>
#include <string>

namespace jax_rnn::cudnn {
namespace {

template <class Descriptor>
Owned<Descriptor> Create(const char* name, Status (*create)(Descriptor*),
                         Status (*destroy)(Descriptor)) {
  Descriptor descriptor = nullptr;
  Check(name, create(&descriptor));
  return {descriptor, destroy};
}

#define JAX_RNN_CREATE(kind)                                                          \
  Create("cudnnCreate" #kind "Descriptor", Libraries().cudnnCreate##kind##Descriptor, \
         Libraries().cudnnDestroy##kind##Descriptor)

// Padded mode costs workspace. Ragged batches need it, and the persistent algorithms are known to
// work with it.
bool IsPadded(const Problem& problem, Algorithm algorithm) {
  return problem.inputs.lengths || algorithm != Algorithm::kStandard;
}

Owned<DataDescriptor> DescribeSequences(const Problem& problem, const std::vector<int>& lengths,
                                        Algorithm algorithm, int width) {
  // The unpacked layout is documented only for padded mode. Full rows lie the same in both.
  const Layout layout =
      IsPadded(problem, algorithm) ? Layout::kTimeMajorUnpacked : Layout::kTimeMajorPacked;
  auto descriptor = JAX_RNN_CREATE(RNNData);
  uint64_t fill = 0;  // Read as one element, which may be a double.
  JAX_RNN_CALL(cudnnSetRNNDataDescriptor, descriptor.get(), problem.network.type, layout,
               problem.steps, problem.batch, width, lengths.data(), &fill);
  return descriptor;
}

Owned<TensorDescriptor> DescribeState(const Problem& problem, int width) {
  auto descriptor = JAX_RNN_CREATE(Tensor);
  const int shape[] = {problem.network.cells(), problem.batch, width};
  const int strides[] = {problem.batch * width, width, 1};
  JAX_RNN_CALL(cudnnSetTensorNdDescriptor, descriptor.get(), problem.network.type, 3, shape,
               strides);
  return descriptor;
}

MathType ChooseMath(const Network& network) {
  if (network.element_bytes() == 2) return MathType::kTensorOp;
  // The default math lets float32 products round to TF32.
  const bool exact = network.type == DataType::kFloat && !network.allow_tf32;
  return exact ? MathType::kFma : MathType::kDefault;
}

// One matrix or bias, where cuDNN says that it is.
struct Block {
  std::string name;
  const void* address;
  int64_t rows, columns;
};

Block ReadBlock(std::string name, TensorDescriptor descriptor, const void* address) {
  DataType type;
  int rank = 0, shape[3] = {}, strides[3] = {};
  JAX_RNN_CALL(cudnnGetTensorNdDescriptor, descriptor, 3, &type, &rank, shape, strides);
  return {std::move(name), address, shape[1], shape[2]};
}

[[noreturn]] void RefuseLayout(const std::string& difference) {
  throw std::runtime_error("cuDNN " + std::to_string(Libraries().cudnnGetVersion()) +
                           " has an unknown weight layout: " + difference +
                           ". Pass implementation=\"xla\".");
}

}  // namespace

Plan::Plan(const Device& device, Handle handle, const Problem& problem,
           const std::vector<int>& lengths, Algorithm algorithm)
    : device_(device),
      handle_(handle),
      problem_(problem),
      dropout_(JAX_RNN_CREATE(Dropout)),
      rnn_(JAX_RNN_CREATE(RNN)),
      x_(DescribeSequences(problem, lengths, algorithm, problem.network.input_size)),
      y_(DescribeSequences(problem, lengths, algorithm, problem.network.output_size())),
      h_(DescribeState(problem, problem.network.carry_size)),
      c_(DescribeState(problem, problem.network.hidden_size)) {
  DescribeNetwork(algorithm);

  const auto key = std::make_tuple(problem.network.key(), algorithm, problem.inputs.weight_bytes);
  static std::mutex mutex;
  static auto* checked = new std::set<std::remove_const_t<decltype(key)>>;
  std::lock_guard lock(mutex);
  if (checked->count(key)) return;
  CheckWeightLayout();
  checked->insert(key);
}

void Plan::DescribeNetwork(Algorithm algorithm) {
  const Network& network = problem_.network;
  // Dropout is JAX's, between calls, so that it follows the key.
  JAX_RNN_CALL(cudnnSetDropoutDescriptor, dropout_.get(), handle_, 0.0f, nullptr, 0, 0);
  JAX_RNN_CALL(cudnnSetRNNDescriptor_v8, rnn_.get(), algorithm, network.cell, BiasMode::kDouble,
               network.directions == 2 ? Direction::kBoth : Direction::kOne, InputMode::kLinear,
               network.type,
               network.type == DataType::kDouble ? DataType::kDouble : DataType::kFloat,
               ChooseMath(network), network.input_size, network.hidden_size, network.carry_size,
               network.layers, dropout_.get(), IsPadded(problem_, algorithm) ? kPaddedIo : 0);
}

// cuDNN promises no layout, only a query, while the flat vector's layout is fixed.
void Plan::CheckWeightLayout() const {
  const Network& network = problem_.network;
  const Inputs& inputs = problem_.inputs;
  size_t bytes = 0;
  JAX_RNN_CALL(cudnnGetRNNWeightSpaceSize, handle_, rnn_.get(), &bytes);
  if (bytes != inputs.weight_bytes) {
    RefuseLayout("it takes " + std::to_string(bytes) + " bytes, and ours takes " +
                 std::to_string(inputs.weight_bytes));
  }

  const char* next = static_cast<const char*>(inputs.weights);
  auto expect = [&](const Block& block, int64_t rows, int64_t columns) {
    if (block.address != next) RefuseLayout(block.name + " is at another offset");
    if (block.rows != rows || block.columns != columns) {
      RefuseLayout(block.name + " has another shape");
    }
    next += rows * columns * network.element_bytes();
  };

  const auto matrix = JAX_RNN_CREATE(Tensor), bias = JAX_RNN_CREATE(Tensor);
  const int gates = network.gates();
  std::vector<Block> biases;
  for (int cell = 0; cell < network.cells(); ++cell) {
    const int input_size = cell < network.directions ? network.input_size : network.output_size();
    // Input matrices, recurrent matrices, then the projection, which has no bias.
    for (int id = 0; id < 2 * gates + network.projects(); ++id) {
      void *matrix_address = nullptr, *bias_address = nullptr;
      JAX_RNN_CALL(cudnnGetRNNWeightParams, handle_, rnn_.get(), cell, bytes, inputs.weights, id,
                   matrix.get(), &matrix_address, bias.get(), &bias_address);
      const std::string place = std::to_string(id) + " of cell " + std::to_string(cell);
      const Block block = ReadBlock("matrix " + place, matrix.get(), matrix_address);
      if (id == 2 * gates) {
        expect(block, network.carry_size, network.hidden_size);
      } else {
        expect(block, network.hidden_size, id < gates ? input_size : network.carry_size);
        biases.push_back(ReadBlock("bias " + place, bias.get(), bias_address));
      }
    }
  }
  for (const Block& block : biases) expect(block, network.hidden_size, 1);
}

size_t Plan::ReserveBytes() const {
  size_t workspace = 0, reserve = 0;
  JAX_RNN_CALL(cudnnGetRNNTempSpaceSizes, handle_, rnn_.get(), ForwardMode::kTraining, x_.get(),
               &workspace, &reserve);
  return reserve;
}

Memory Plan::Workspace(ForwardMode mode) {
  size_t workspace = 0, reserve = 0;
  JAX_RNN_CALL(cudnnGetRNNTempSpaceSizes, handle_, rnn_.get(), mode, x_.get(), &workspace,
               &reserve);
  if (workspace > workspace_.bytes) workspace_ = device_.allocate(workspace);
  return workspace_;
}

void Plan::Forward(const Outputs& outputs, Memory reserve) {
  const Inputs& in = problem_.inputs;
  const ForwardMode mode = reserve.data ? ForwardMode::kTraining : ForwardMode::kInference;
  const Memory work = Workspace(mode);
  JAX_RNN_CALL(cudnnRNNForward, handle_, rnn_.get(), mode, in.lengths, x_.get(), in.x, y_.get(),
               outputs.y, h_.get(), in.h, outputs.h, c_.get(), in.c, outputs.c, in.weight_bytes,
               in.weights, work.bytes, work.data, reserve.bytes, reserve.data);
}

void Plan::Backward(const void* y, const Cotangents& cotangents, const Gradients& gradients,
                    Memory reserve) {
  const Inputs& in = problem_.inputs;
  const Memory work = Workspace(ForwardMode::kTraining);
  // This leaves the gates' gradients in the reserve, where the next call reads them.
  JAX_RNN_CALL(cudnnRNNBackwardData_v8, handle_, rnn_.get(), in.lengths, y_.get(), y, cotangents.y,
               x_.get(), gradients.x, h_.get(), in.h, cotangents.h, gradients.h, c_.get(), in.c,
               cotangents.c, gradients.c, in.weight_bytes, in.weights, work.bytes, work.data,
               reserve.bytes, reserve.data);
  if (!gradients.weights) return;
  // cuDNN can only add to the weights' gradient.
  JAX_RNN_CALL(cuMemsetD8Async, reinterpret_cast<DeviceAddress>(gradients.weights), 0,
               in.weight_bytes, device_.stream);
  JAX_RNN_CALL(cudnnRNNBackwardWeights_v8, handle_, rnn_.get(), GradientMode::kAdd, in.lengths,
               x_.get(), in.x, h_.get(), in.h, y_.get(), y, in.weight_bytes, gradients.weights,
               work.bytes, work.data, reserve.bytes, reserve.data);
}

}  // namespace jax_rnn::cudnn
