// The integer tiles for codes that go through a table, or have been through one.
#include "tiles.h"

namespace qsubclass {

IntegerTile table_tile(Kind kind, int height) {
  IntegerTile tile = {};
  with_codes(kind, [&](auto codes) {
    using C = decltype(codes);
    if constexpr (C::kTable || C::kWidth < C::kBits) tile = integer_tile_of<C>(height);
  });
  return tile;
}

}  // namespace qsubclass
