#pragma once

#include <memory>
#include <vector>

#include "problem.h"

namespace jax_rnn::cudnn {

template <class Descriptor>
using Owned = std::unique_ptr<std::remove_pointer_t<Descriptor>, Status (*)(Descriptor)>;

// A problem described to cuDNN for one algorithm. Descriptors take microseconds to make, so none
// outlives its call and no stale one can be picked up.
class Plan {
 public:
  // Throws unless cuDNN lays out the weights as we do. `lengths` is a host copy, one per row.
  Plan(const Device& device, Handle handle, const Problem& problem, const std::vector<int>& lengths,
       Algorithm algorithm);

  // The size of the reserve that training needs.
  size_t ReserveBytes() const;

  // An empty reserve selects inference mode.
  void Forward(const Outputs& outputs, Memory reserve);

  // Overwrites the reserve.
  void Backward(const void* y, const Cotangents& cotangents, const Gradients& gradients,
                Memory reserve);

 private:
  void DescribeNetwork(Algorithm algorithm);
  void CheckWeightLayout() const;
  Memory Workspace(ForwardMode mode);

  const Device& device_;
  Handle handle_;
  const Problem& problem_;
  Owned<DropoutDescriptor> dropout_;
  Owned<RnnDescriptor> rnn_;
  Owned<DataDescriptor> x_, y_;
  Owned<TensorDescriptor> h_, c_;
  Memory workspace_;
};

}  // namespace jax_rnn::cudnn
