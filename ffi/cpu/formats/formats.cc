// Built once for each instruction set, whose name is JAX_RNN_ISA. For an extension of another set,
// it holds only the format that the extension speeds up.

#include "products.h"

#if defined(JAX_RNN_WITH_AVX512_BF16)
#include "bfloat16.h"
#include "strips.h"

namespace jax_rnn::JAX_RNN_ISA {

extern const Products kBfloat16 = {"bfloat16 with AVX-512 BF16 dot products",
                                   0.5,
                                   MultiplyInStrips<Pairs>,
                                   Pack<Pairs>,
                                   PackRow<Pairs>,
                                   PackTransposed<Pairs>,
                                   nullptr};

}  // namespace jax_rnn::JAX_RNN_ISA

#else
#include "int8.h"

namespace jax_rnn::JAX_RNN_ISA {

extern const Products kInt8 = {kByteDots, kByteDotCost, MultiplyInStrips<Int8>, PackInt8, nullptr,
                               nullptr,   nullptr};

}  // namespace jax_rnn::JAX_RNN_ISA
#endif

#if !defined(JAX_RNN_EXTENSION)
#include "bfloat16.h"
#include "float32.h"
#include "unpacked.h"

namespace jax_rnn::JAX_RNN_ISA {

extern const Products kFloat32 = {"float32",
                                  1,
                                  [](const Product& p) {
                                    p.b_stride ? MultiplyInBands<Float32>(p)
                                               : MultiplyInStrips<Float32>(p);
                                  },
                                  Pack<Float32>,
                                  PackRow<Float32>,
                                  PackTransposed<Float32>,
                                  MultiplyUnpacked};

extern const Products kBfloat16 = {
    "bfloat16 widened to float32, as there is no bfloat16 dot product",
    1,
    [](const Product& p) {
      p.panels ? MultiplyInStrips<WidenedPairs>(p) : MultiplyInStrips<RoundedFloats>(p);
    },
    Pack<RoundedFloats>,
    PackRow<RoundedFloats>,
    PackTransposed<RoundedFloats>,
    nullptr};

}  // namespace jax_rnn::JAX_RNN_ISA
#endif
