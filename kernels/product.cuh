// The pointwise product that a Config asks for, with its inputs from a Source.
#pragma once

#include "block_product.cuh"
#include "relay_product.cuh"

namespace sepconv {

template <class Config, class Source>
using ProductOf = Choose<ProductShape<Config>::kIsRelay, RelayProduct<Config, Source>,
                         BlockProduct<Config, Source>>;

}  // namespace sepconv
