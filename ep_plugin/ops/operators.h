// Every operator. The library registers this list, and Python reads its schemas.
#pragma once

#include "ops/attention.h"
#include "ops/check_version.h"
#include "ops/embedding.h"
#include "ops/head.h"
#include "ops/layers.h"
#include "ops/linear.h"
#include "ops/mlp.h"
#include "ops/norms.h"
#include "ops/pack_tokens.h"
#include "ops/qkv_projection.h"
#include "ops/recurrences.h"
#include "ops/rotary_table.h"
#include "ops/sparse_head.h"
#include "ops/sum_tokens.h"
#include "ops/unpack_tokens.h"

namespace amx {

// Calls visit.operator()<Op>() for each.
template <class Visit>
void for_each_operator(const Visit& visit) {
  const auto each = [&]<class... Ops> { (visit.template operator()<Ops>(), ...); };
  each.template operator()<CheckVersion, PackTokens, Embedding, RotaryTable, Layers, QkvProjection,
                           Attention, ShortConvolution, GatedDeltaRule, Linear, Mlp, GatedMlp,
                           RmsNorm, LayerNorm, Head, SparseHead, SumTokens, UnpackTokens>();
}

}  // namespace amx
