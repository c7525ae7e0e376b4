//! Canonical XML 1.1 without comments, for one element of a document that has no DTD.
//!
//! Processing instructions and inherited `xml:` attributes are not written. Nothing reads them, and a signed document
//! that had any would fail to verify.

use roxmltree::Node;

/// The canonical form of `element`, leaving out `omitted` and all inside it.
pub(super) fn canonical(element: Node, omitted: Option<Node>) -> String {
    let mut output = String::new();
    write_element(element, None, omitted, &mut output);
    output
}

fn write_element(element: Node, written_parent: Option<Node>, omitted: Option<Node>, output: &mut String) {
    let source = element.document().input_text();
    let tag = &source[element.range().start + 1..];
    let name = tag.split(|letter: char| letter.is_ascii_whitespace() || matches!(letter, '/' | '>')).next();
    let name = name.unwrap_or_default();
    output.extend(["<", name]);

    let inherited = |prefix| written_parent.and_then(|parent| parent.lookup_namespace_uri(prefix)).unwrap_or_default();
    let mut namespaces: Vec<_> = element.namespaces().filter(|it| it.uri() != inherited(it.name())).collect();
    namespaces.sort_by_key(|namespace| namespace.name());
    for namespace in namespaces {
        let name = namespace.name().map_or("xmlns".into(), |prefix| format!("xmlns:{prefix}"));
        write_attribute(&name, namespace.uri(), output);
    }
    let mut attributes: Vec<_> = element.attributes().collect();
    attributes.sort_by_key(|attribute| (attribute.namespace(), attribute.name()));
    for attribute in attributes {
        let name = source[attribute.range()].split('=').next().unwrap_or_default();
        write_attribute(name.trim_end(), attribute.value(), output);
    }
    output.push('>');

    for child in element.children().filter(|&child| Some(child) != omitted) {
        if child.is_element() {
            write_element(child, Some(element), omitted, output);
        } else if child.is_text() {
            escape(child.text().unwrap_or_default(), false, output);
        }
    }
    output.extend(["</", name, ">"]);
}

fn write_attribute(name: &str, value: &str, output: &mut String) {
    output.extend([" ", name, "=\""]);
    escape(value, true, output);
    output.push('"');
}

fn escape(text: &str, in_attribute: bool, output: &mut String) {
    for letter in text.chars() {
        match (letter, in_attribute) {
            ('&', _) => output.push_str("&amp;"),
            ('<', _) => output.push_str("&lt;"),
            ('\r', _) => output.push_str("&#xD;"),
            ('>', false) => output.push_str("&gt;"),
            ('"', true) => output.push_str("&quot;"),
            ('\t', true) => output.push_str("&#x9;"),
            ('\n', true) => output.push_str("&#xA;"),
            _ => output.push(letter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sorts_escapes_and_drops_what_the_standard_says() {
        let xml = "<a xmlns:z='urn:1' xmlns='urn:0' xmlns:y='urn:2' y:k = '>' z:k='\"&#9;' b='1'>\r\n\
                   <!-- c --><z:b xmlns:z='urn:1'/><![CDATA[<>&]]></a>";
        let document = roxmltree::Document::parse(xml).unwrap();
        let root = document.root_element();
        let declarations = r#"xmlns="urn:0" xmlns:y="urn:2" xmlns:z="urn:1""#;
        let whole = format!("<a {declarations} b=\"1\" z:k=\"&quot;&#x9;\" y:k=\">\">\n<z:b></z:b>&lt;&gt;&amp;</a>");
        assert_eq!(canonical(root, None), whole);
        let child = root.first_element_child().unwrap();
        assert_eq!(canonical(root, Some(child)), whole.replace("<z:b></z:b>", ""));
        assert_eq!(canonical(child, None), format!("<z:b {declarations}></z:b>"));
    }
}
