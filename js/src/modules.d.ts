declare module "*.css" {
  const text: string;
  export default text;
}

declare module "plotly.js/lib/core" {
  export { default } from "plotly.js";
}
