/* The kernels that are compiled once per instruction set. See isa/layer.h. */
#pragma once

#include "attention.h"
#include "draw.h"
#include "gates.h"
#include "ggml_quantize.h"
#include "latent.h"
#include "linear.h"
#include "pack.h"
#include "rotary.h"
#include "rows.h"
#include "scan.h"
#include "score.h"
#include "short_conv.h"
#include "split_norm.h"
#include "timestamps.h"
#include "truncate.h"

EXPORT const int64_t SYMBOL(panel_width) = PANEL;
EXPORT const int64_t SYMBOL(tile_rows) = TILE_ROWS;
EXPORT const int64_t SYMBOL(latent_keys) = LATENT_KEYS;
EXPORT const int64_t SYMBOL(latent_parts) = LATENT_PARTS;
EXPORT const int64_t SYMBOL(chunk_keys) = CHUNK_KEYS;
EXPORT const int64_t SYMBOL(block_inputs) = BLOCK_INPUTS;
EXPORT const int64_t SYMBOL(block_words) = sizeof(Block) / 4;
EXPORT const int64_t SYMBOL(short_group) = SHORT_GROUP;
EXPORT const int64_t SYMBOL(strip_columns) = STRIP;
