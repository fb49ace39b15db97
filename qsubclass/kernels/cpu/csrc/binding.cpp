// Registers the CPU kernels with torch, through its stable ABI. Everything that the arithmetic
// assumes about a tensor is checked in these headers.
#include "binding_attention.h"
#include "binding_dense.h"
#include "binding_direct.h"
#include "binding_grouped.h"
#include "binding_linear.h"
#include "binding_lookup.h"
#include "binding_merged.h"
#include "binding_rounding.h"

namespace qsubclass {

extern "C" __attribute__((visibility("default"))) void qsubclass_lead_team(void (*step)()) {
  static thread_local const auto team = std::make_unique<Team>();
  if (Team::current) step();
  else team->lead(torch_threads(), step);
}

QS_DIRECT(merged_blocked_linear, merged_blocked_linear);
QS_DIRECT(merged_wide_linear, merged_wide_linear);
QS_DIRECT(decode_attention, checked_decode_attention);

STABLE_TORCH_LIBRARY_IMPL(qsubclass, CPU, library) {
  library.impl("blocked_linear", TORCH_BOX(&layout_linear<Layout::blocked>));
  library.impl("plain_linear", TORCH_BOX(&layout_linear<Layout::plain>));
  library.impl("tiled_linear", TORCH_BOX(&layout_linear<Layout::tiled>));
  library.impl("marlin_linear", TORCH_BOX(&layout_linear<Layout::marlin>));
  library.impl("int8_linear", TORCH_BOX(&layout_linear<Layout::int8>));
  library.impl("merged_blocked_linear", TORCH_BOX(&merged_blocked_linear));
  library.impl("grouped_linear", TORCH_BOX(&grouped_linear));
  library.impl("blocked_embedding", TORCH_BOX(&layout_embedding<Layout::blocked>));
  library.impl("int8_embedding", TORCH_BOX(&layout_embedding<Layout::int8>));
  library.impl("dense_linear", TORCH_BOX(&checked_dense_linear));
  library.impl("decode_attention", TORCH_BOX(&checked_decode_attention));
  library.impl("wide_linear", TORCH_BOX(&wide_linear));
  library.impl("merged_wide_linear", TORCH_BOX(&merged_wide_linear));
  library.impl("wide_grouped_linear", TORCH_BOX(&wide_grouped_linear));
  library.impl("wide_embedding", TORCH_BOX(&wide_embedding));
  library.impl("gemm", TORCH_BOX(&checked_gemm));
  library.impl("round_columns", TORCH_BOX(&checked_round_columns));
}

}  // namespace qsubclass
