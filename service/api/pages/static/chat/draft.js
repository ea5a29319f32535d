// A message that is being written, in the composer or in an edit.

import { element } from "../shared/elements.js";
import { iconButton } from "./buttons.js";

// Such a device's keyboard has no Shift+Enter, and covers half the page whenever a box has the focus.
export const touchScreen = matchMedia("(pointer: coarse)");

export const thumbnail = ({ name, url }) => element("img", { src: url, alt: name });

export class Draft {
  // `form` has a textarea named `text`, and a box of the class `pictures`.
  constructor(form) {
    this.box = form.elements.text;
    this.tray = form.querySelector(".pictures");
    this.pictures = [];
    this.box.addEventListener("input", () => this.fit());
    this.box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.isComposing || event.shiftKey) return;
      if (touchScreen.matches && !event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      form.requestSubmit();
    });
  }

  get isEmpty() {
    return !this.box.value.trim() && !this.pictures.length;
  }

  get message() {
    return { text: this.box.value, pictures: this.pictures };
  }

  set message({ text, pictures }) {
    this.box.value = text;
    this.fit();
    this.showPictures(pictures);
  }

  fit() {
    this.box.style.height = "auto";
    this.box.style.height = `${this.box.scrollHeight}px`;
  }

  showPictures(pictures) {
    this.pictures = pictures;
    const removable = (picture) => {
      const remove = iconButton("remove", `Remove ${picture.name}`, () => {
        this.showPictures(pictures.filter((other) => other !== picture));
        this.box.focus();
      });
      return element("span", {}, thumbnail(picture), remove);
    };
    this.tray.replaceChildren(...pictures.map(removable));
  }
}
