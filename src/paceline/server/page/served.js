// What the chosen model can do, as `/page/model` last told it.

export const served = {};
