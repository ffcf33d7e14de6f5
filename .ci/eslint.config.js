// Its modules are found through NODE_PATH.
module.exports = [
  require("@eslint/js").configs.recommended,
  { languageOptions: { sourceType: "script", globals: require("globals").browser } },
  { files: ["**/eslint.config.js"], languageOptions: { sourceType: "commonjs" } },
];
